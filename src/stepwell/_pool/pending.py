"""Steps and resets that were sent and not yet received, and the choice of what `recv` returns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError

from stepwell._backends.handle import Future
from stepwell._buffers import packed_infos
from stepwell._errors import name_environments
from stepwell._pool.batch import PlacedOverflow, overflows_of
from stepwell._pool.partition import EnvSubset
from stepwell._pool.worker_group import WorkerGroup
from stepwell._protocol.replies import Overflow


@dataclass(eq=False, slots=True)
class _Entry:
    """One worker's part of one send."""

    number: int
    """Counts the sends."""
    sent: EnvSubset
    future: Future
    remaining: Sequence[int]
    """The indices into the future's environments of those that are still pending."""


class PendingSteps:
    """Is the one record of which environments are in flight.

    Attributes:
        of_env: The entry of each such environment.
    """

    def __init__(self, group: WorkerGroup) -> None:
        self.of_env: dict[int, _Entry] = {}
        self._group = group
        self._entries: list[_Entry] = []
        self._sends = 0

    def in_order(self) -> tuple[int, ...]:
        return tuple(entry.future.part.env_ids[at] for entry, at in _in_order(self._entries))

    def check_free(self, env_ids: list[int]) -> None:
        """Raise `AlreadyPendingCallError` if any of these environments is in flight."""
        if not self.of_env.keys().isdisjoint(env_ids):
            busy = [env_id for env_id in env_ids if env_id in self.of_env]
            method = type(self.of_env[busy[0]].future.command).__name__.lower()
            message = f"the {method} of {name_environments(busy)} is in flight; call recv() first"
            raise AlreadyPendingCallError(message, method)

    def add(self, subset: EnvSubset, futures: list[Future]) -> None:
        self._sends += 1
        for future in futures:
            env_ids = future.part.env_ids
            entry = _Entry(self._sends, subset, future, range(len(env_ids)))
            self.of_env.update(dict.fromkeys(env_ids, entry))
            self._entries.append(entry)

    def remove(self, env_ids: Iterable[int]) -> None:
        of_env = self.of_env
        for entry in {of_env.pop(env_id) for env_id in env_ids if env_id in of_env}:
            own = entry.future.part.env_ids
            entry.remaining = [at for at in entry.remaining if of_env.get(own[at]) is entry]
        self._entries = [entry for entry in self._entries if entry.remaining] if of_env else []

    def take_ready(
        self, min_envs: int | None, max_envs: int | None, timeout: float | None
    ) -> tuple[EnvSubset, list[PlacedOverflow]]:
        """Wait for `min_envs`, and take up to `max_envs` of those ready, earliest first."""
        least, most = self._bounds(min_envs, max_envs)
        oldest = self._entries[0]
        if oldest.number == self._entries[-1].number and least == len(oldest.sent.env_ids):
            return self.take_send(oldest.sent, timeout)
        self._group.wait_until(lambda: self._count_ready() >= least, timeout)
        done = [entry for entry in self._entries if entry.future.done]
        self._raise_first_error(done)
        env_ids: list[int] = []
        taken: dict[_Entry, dict[int, int]] = {}
        for entry, at in _in_order(done)[:most]:
            if entry.future.result:
                taken.setdefault(entry, {})[at] = len(env_ids)
            env_ids.append(entry.future.part.env_ids[at])
        overflows = [_part_of_overflow(entry.future, places) for entry, places in taken.items()]
        subset = self._group.partition.select(env_ids)
        self.remove(env_ids)
        return subset, overflows

    def take_send(
        self, subset: EnvSubset, timeout: float | None
    ) -> tuple[EnvSubset, list[PlacedOverflow]]:
        """Wait for the whole of the one send that was given these environments, and take it."""
        first = self.of_env.get(subset.env_ids[0])
        entries = [entry for entry in self._entries if first and entry.number == first.number]
        whole = sum([len(entry.remaining) for entry in entries]) == len(subset.env_ids)
        if not (first and whole and first.sent.env_ids == subset.env_ids):
            named = name_environments(subset.env_ids)
            raise NoAsyncCallError(f"no one send that is in flight was given {named}", "recv")
        futures = [entry.future for entry in entries]
        if self._group.wait(futures, timeout):
            self._raise_first_error(entries)
        if len(entries) == len(self._entries):
            self._entries, self.of_env = [], {}
        else:
            self._entries = [entry for entry in self._entries if entry.number != first.number]
            for env_id in subset.env_ids:
                del self.of_env[env_id]
        return first.sent, overflows_of(futures)

    def _bounds(self, min_envs: int | None, max_envs: int | None) -> tuple[int, int]:
        count = len(self.of_env)
        if not count:
            raise NoAsyncCallError("no environment is in flight; call send() first", "recv")
        for name, value in (("min_envs", min_envs), ("max_envs", max_envs)):
            if value is not None and not (hasattr(value, "__index__") and value >= 1):
                raise ValueError(f"{name} must be a whole number from 1 up, not {value!r}")
        most = count if max_envs is None else min(max_envs, count)
        if min_envs is not None and min_envs > most:
            limit = f"max_envs={max_envs}" if most < count else f"the {count} in flight"
            raise ValueError(f"min_envs={min_envs} is more than {limit}")
        return min_envs or most, most

    def _count_ready(self) -> int:
        """Count the environments that are ready. A failure counts as all, as it ends the wait."""
        count = 0
        for entry in self._entries:
            if entry.future.done:
                count += len(self.of_env if entry.future.error else entry.remaining)
        return count

    def _raise_first_error(self, entries: list[_Entry]) -> None:
        """Raise the first error among these entries.

        The environments that failed with it stop being pending; the others can still be received.
        """
        for entry in entries:
            if error := entry.future.error:
                self.remove([it for it, own in self.of_env.items() if own.future.error is error])
                raise error


def _in_order(entries: list[_Entry]) -> list[tuple[_Entry, int]]:
    """Return each pending environment's entry and index, in the order in which they were sent."""
    each = [(entry, at) for entry in entries for at in entry.remaining]
    if len(entries) > 1:
        each.sort(key=lambda it: (it[0].number, it[0].future.part.positions[it[1]]))
    return each


def _part_of_overflow(future: Future, places: dict[int, int]) -> PlacedOverflow:
    """Return the overflow of some of a future's environments. `places` has their batch rows."""
    overflow: Overflow = future.result
    count = len(future.part.env_ids)
    if len(places) < count:
        infos, invalid = packed_infos.unpack(overflow.infos, count), set(overflow.invalid)
        overflow = Overflow(
            packed_infos.pack([infos[at] for at in places]),
            None,
            [index for index, at in enumerate(places) if at in invalid],
            {
                index: overflow.finals[at]
                for index, at in enumerate(places)
                if at in overflow.finals
            },
        )
    return list(places.values()), overflow
