"""Steps and resets that were sent and not yet received, and the choice of what `recv` returns."""

from collections.abc import Callable, Iterable
from heapq import heapify, heappop, heappush
from operator import attrgetter
from typing import Any

from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError

from stepwell._backends.handle import Future
from stepwell._buffers import packed_infos
from stepwell._errors import name_environments
from stepwell._pool.batch import PlacedOverflow, overflows_of
from stepwell._pool.partition import EnvSubset
from stepwell._pool.worker_group import WorkerGroup
from stepwell._protocol.replies import Overflow
from stepwell._util.arguments import whole_number


class SentPart(Future):
    """One worker's part of one send. It reports when it is done, so that no wait looks at all.

    Attributes:
        number: Counts the sends.
        sent: The environments of the whole send.
        remaining: How many of its own environments are still in flight.
    """

    __slots__ = ("_answered", "_done", "_unpacked", "number", "remaining", "sent")

    def __init__(
        self, future: Future, number: int, sent: EnvSubset, answered: "dict[SentPart, None]"
    ) -> None:
        self.part, self.command, self.message = future.part, future.command, future.message
        self.result = self.error = None
        self._unpacked: list[Any] | None = None
        self.number, self.sent, self.remaining = number, sent, 0
        self._answered, self._done = answered, False

    def _finish(self, done: bool) -> None:
        self._done = done
        if self.remaining:
            self._answered[self] = None

    done = property(attrgetter("_done"), _finish)

    def overflow_of(self, places: dict[int, int]) -> PlacedOverflow:
        """Return the overflow of some of its environments. `places` has their rows in the batch."""
        overflow: Overflow = self.result
        count = len(self.part.env_ids)
        if len(places) < count:
            if self._unpacked is None:
                self._unpacked = packed_infos.unpack(overflow.infos, count)
            infos, finals = self._unpacked, overflow.finals
            overflow = Overflow(
                packed_infos.pack([infos[at] for at in places]),
                None,
                {index: finals[at] for index, at in enumerate(places) if at in finals},
            )
        return list(places.values()), overflow


class PendingSteps:
    """Is the one record of which environments are in flight.

    Attributes:
        of_env: The part that holds each such environment, in the order of the sends.
    """

    def __init__(self, group: WorkerGroup) -> None:
        self.of_env: dict[int, SentPart] = {}
        self._group = group
        self._sends = 0
        self._latest: list[Any] = []
        """The parts of the last send, which are often all that is in flight."""
        self._answered: dict[SentPart, None] = {}
        """The parts that have failed, or that are done and not yet in the queue."""
        self._queue: list[tuple[int, int, int, SentPart]] = []
        """A heap of the environments that are ready: the send's number, the position in the send,
        the index in the part, and the part. Those that have left otherwise are skipped later."""
        self._ready = 0

    def in_order(self) -> tuple[int, ...]:
        each = [
            (part.number, position, env_id)
            for part in set(self.of_env.values())
            for position, env_id in zip(part.part.positions, part.part.env_ids, strict=True)
            if self.of_env.get(env_id) is part
        ]
        return tuple(env_id for _, _, env_id in sorted(each))

    def check_free(self, env_ids: list[int]) -> None:
        """Raise `AlreadyPendingCallError` if any of these environments is in flight."""
        if not self.of_env.keys().isdisjoint(env_ids):
            busy = [env_id for env_id in env_ids if env_id in self.of_env]
            method = type(self.of_env[busy[0]].command).__name__.lower()
            message = f"the {method} of {name_environments(busy)} is in flight; call recv() first"
            raise AlreadyPendingCallError(message, method)

    def start(
        self, subset: EnvSubset, futures: list[Future], submit: Callable[[Any], None]
    ) -> list[SentPart]:
        """Submit these commands, and note that their environments are in flight."""
        self._sends += 1
        parts = []
        for future in futures:
            parts.append(SentPart(future, self._sends, subset, self._answered))
        submit(parts)
        for part in parts:
            env_ids = part.part.env_ids
            self.of_env |= dict.fromkeys(env_ids, part)
            part.remaining = len(env_ids)
            if part._done:
                self._answered[part] = None
        self._latest = parts
        return parts

    def remove(self, env_ids: Iterable[int]) -> None:
        of_env, answered = self.of_env, self._answered
        for env_id in env_ids:
            if part := of_env.pop(env_id, None):
                part.remaining -= 1
                if part not in answered:
                    self._ready -= part._done
                elif not part.remaining:
                    del answered[part]
        if not of_env:
            self._forget()

    def take_ready(
        self, min_envs: int | None, max_envs: int | None, timeout: float | None
    ) -> tuple[EnvSubset, list[PlacedOverflow]]:
        """Wait for `min_envs`, and take up to `max_envs` of those ready, earliest first."""
        least = most = count = len(self.of_env)
        if not (count and min_envs is None and max_envs is None):
            least, most = self._bounds(min_envs, max_envs)
        if least == count:
            parts, whole = self._latest, 0
            for part in parts:
                whole += part.remaining
            if count == whole == len(part.sent.env_ids):
                if self._group.wait(parts, timeout):
                    raise self._drop_failed(parts)
                self._forget()
                return part.sent, overflows_of(parts)
        self._group.wait_until(lambda: self._has_ready(least), timeout)
        if self._answered:
            raise self._drop_failed(self._answered)
        env_ids: list[int] = []
        taken: dict[SentPart, dict[int, int]] = {}
        of_env, queue = self.of_env, self._queue
        most = min(most, self._ready)
        self._ready -= most
        while most:
            _, _, at, part = heappop(queue)
            if of_env.get(env_id := part.part.env_ids[at]) is part:
                del of_env[env_id]
                part.remaining -= 1
                most -= 1
                if part.result:
                    taken.setdefault(part, {})[at] = len(env_ids)
                env_ids.append(env_id)
        if not of_env:
            self._forget()
        overflows = [part.overflow_of(places) for part, places in taken.items()]
        return self._group.partition.select(env_ids), overflows

    def take_send(
        self, subset: EnvSubset, timeout: float | None
    ) -> tuple[EnvSubset, list[PlacedOverflow]]:
        """Wait for the whole of the one send that was given these environments, and take it."""
        found = [self.of_env.get(own.env_ids[0]) for own in subset.parts]
        parts = [it for it in found if it and found[0] and it.number == found[0].number]
        is_whole = sum([it.remaining for it in parts]) == len(subset.env_ids)
        if not (is_whole and parts[0].sent.env_ids == subset.env_ids):
            named = name_environments(subset.env_ids)
            raise NoAsyncCallError(f"no one send that is in flight was given {named}", "recv")
        return subset, self.take(parts, timeout)

    def take(self, parts: list[Any], timeout: float | None) -> list[PlacedOverflow]:
        """Wait for these parts, end their flight, and return their overflows."""
        for part in parts:
            if part.remaining < len(part.part.env_ids):
                if any([it.error for it in parts]):
                    raise self._drop_failed(parts)
                named = name_environments(part.sent.env_ids)
                message = f"recv() or discard() has taken some of the send to {named}"
                raise NoAsyncCallError(message, "result")
        if self._group.wait(parts, timeout):
            raise self._drop_failed(parts)
        of_env = self.of_env
        for part in parts:
            if part in self._answered:
                del self._answered[part]
            else:
                self._ready -= part.remaining
            part.remaining = 0
            for env_id in part.part.env_ids:
                del of_env[env_id]
        if not of_env:
            self._forget()
        return overflows_of(parts)

    def _forget(self) -> None:
        """End the flight of the last send, which is all that is left, and let go of the table."""
        for part in self._latest:
            part.remaining = 0
        self.of_env, self._latest, self._queue, self._ready = {}, [], [], 0
        self._answered.clear()

    def _bounds(self, min_envs: int | None, max_envs: int | None) -> tuple[int, int]:
        count = len(self.of_env)
        if not count:
            raise NoAsyncCallError("no environment is in flight; call send() first", "recv")
        for name, value in (("min_envs", min_envs), ("max_envs", max_envs)):
            if value is not None:
                whole_number(value, name)
        most = count if max_envs is None else min(max_envs, count)
        if min_envs is not None and min_envs > most:
            limit = f"max_envs={max_envs}" if most < count else f"the {count} in flight"
            raise ValueError(f"min_envs={min_envs} is more than {limit}")
        return min_envs or most, most

    def _has_ready(self, count: int) -> bool:
        """Queue what has been answered. Return whether `count` are ready, or any has failed."""
        if len(self._queue) > 2 * len(self._group.partition.worker_of):
            holder = self.of_env.get
            self._queue = [it for it in self._queue if holder(it[3].part.env_ids[it[2]]) is it[3]]
            heapify(self._queue)
        for part in list(self._answered):
            if not part.error:
                del self._answered[part]
                self._ready += part.remaining
                for at, position in enumerate(part.part.positions):
                    heappush(self._queue, (part.number, position, at, part))
        return self._ready >= count or bool(self._answered)

    def _drop_failed(self, parts: Iterable[SentPart]) -> BaseException:
        """Return the first error among these parts, and end the flight of all that it has cost."""
        failed = [part for part in parts if part.error]
        error = min(failed, key=lambda part: (part.number, part.part.positions[0])).error
        assert error is not None
        for part in [it for it in self._answered if it.error is error]:
            self.remove([it for it in part.part.env_ids if self.of_env.get(it) is part])
        return error
