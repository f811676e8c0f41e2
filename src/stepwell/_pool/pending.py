"""Steps and resets that were sent and not yet received, and the choice of what `recv` returns."""

from collections.abc import Iterable
from heapq import heapify, heappop, heappush

from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError

from stepwell._backends.handle import Future
from stepwell._buffers import packed_infos
from stepwell._errors import name_environments
from stepwell._pool.batch import PlacedOverflow, overflows_of
from stepwell._pool.partition import EnvSubset
from stepwell._pool.worker_group import WorkerGroup
from stepwell._protocol.replies import Overflow


class SentPart(Future):
    """One worker's part of one send. It reports when it is done, so that no wait looks at all.

    Attributes:
        number: Counts the sends.
        sent: The environments of the whole send.
        remaining: How many of its own environments are still in flight.
    """

    __slots__ = ("_answered", "_done", "number", "remaining", "sent")

    def __init__(
        self, future: Future, number: int, sent: EnvSubset, answered: "dict[SentPart, None]"
    ) -> None:
        self.part, self.command, self.message = future.part, future.command, future.message
        self.result = self.error = None
        self.number, self.sent, self.remaining = number, sent, 0
        self._answered, self._done = answered, False

    @property
    def done(self) -> bool:
        return self._done

    @done.setter
    def done(self, done: bool) -> None:
        self._done = done
        if done and self.remaining:
            self._answered[self] = None


class PendingSteps:
    """Is the one record of which environments are in flight.

    Attributes:
        of_env: The part that holds each such environment, in the order of the sends.
    """

    def __init__(self, group: WorkerGroup) -> None:
        self.of_env: dict[int, SentPart] = {}
        self._group = group
        self._sends = 0
        self._answered: dict[SentPart, None] = {}
        """The parts that have failed, or that are done and not yet in the queue."""
        self._queue: list[tuple[int, int, int, SentPart]] = []
        """A heap of the environments that are ready: the send's number, the position in the send,
        the index in the part, and the part. Those that have left otherwise are skipped later."""
        self._ready = 0

    def in_order(self) -> tuple[int, ...]:
        parts = set(self.of_env.values())
        places = [it for part in parts for it in _places(part) if self._holds(it[3], it[2])]
        return tuple(part.part.env_ids[at] for _, _, at, part in sorted(places))

    def check_free(self, env_ids: list[int]) -> None:
        """Raise `AlreadyPendingCallError` if any of these environments is in flight."""
        if not self.of_env.keys().isdisjoint(env_ids):
            busy = [env_id for env_id in env_ids if env_id in self.of_env]
            method = type(self.of_env[busy[0]].command).__name__.lower()
            message = f"the {method} of {name_environments(busy)} is in flight; call recv() first"
            raise AlreadyPendingCallError(message, method)

    def new_parts(self, subset: EnvSubset, futures: list[Future]) -> list[SentPart]:
        """Return the futures to submit in place of these, and then to `add`."""
        self._sends += 1
        return [SentPart(future, self._sends, subset, self._answered) for future in futures]

    def add(self, parts: list[SentPart]) -> None:
        for part in parts:
            self.of_env.update(dict.fromkeys(part.part.env_ids, part))
            part.remaining = len(part.part.env_ids)
            if part.done:
                self._answered[part] = None

    def remove(self, env_ids: Iterable[int]) -> None:
        for env_id in env_ids:
            if part := self.of_env.pop(env_id, None):
                part.remaining -= 1
                if part not in self._answered:
                    self._ready -= part.done
                elif not part.remaining:
                    del self._answered[part]

    def take_ready(
        self, min_envs: int | None, max_envs: int | None, timeout: float | None
    ) -> tuple[EnvSubset, list[PlacedOverflow]]:
        """Wait for `min_envs`, and take up to `max_envs` of those ready, earliest first."""
        least, most = self._bounds(min_envs, max_envs)
        if least == len(self.of_env):
            sent = next(iter(self.of_env.values())).sent
            if least == len(sent.env_ids) and (parts := self._whole_send(sent)):
                return sent, overflows_of(self.take(parts, timeout))  # type: ignore[arg-type]
        self._group.wait_until(lambda: self._has_ready(least), timeout)
        if self._answered:
            raise self._drop_failed(self._answered)
        env_ids: list[int] = []
        taken: dict[SentPart, dict[int, int]] = {}
        most = min(most, self._ready)
        while len(env_ids) < most:
            _, _, at, part = heappop(self._queue)
            if self._holds(part, at):
                if part.result:
                    taken.setdefault(part, {})[at] = len(env_ids)
                env_ids.append(part.part.env_ids[at])
        self.remove(env_ids)
        overflows = [_part_of_overflow(part, places) for part, places in taken.items()]
        return self._group.partition.select(env_ids), overflows

    def take_send(
        self, subset: EnvSubset, timeout: float | None
    ) -> tuple[EnvSubset, list[PlacedOverflow]]:
        """Wait for the whole of the one send that was given these environments, and take it."""
        if not (parts := self._whole_send(subset)):
            named = name_environments(subset.env_ids)
            raise NoAsyncCallError(f"no one send that is in flight was given {named}", "recv")
        return subset, overflows_of(self.take(parts, timeout))  # type: ignore[arg-type]

    def take(self, parts: list[SentPart], timeout: float | None) -> list[SentPart]:
        """Wait for these parts, and end their flight."""
        for part in parts:
            if part.remaining < len(part.part.env_ids):
                if any([it.error for it in parts]):
                    raise self._drop_failed(parts)
                named = name_environments(part.sent.env_ids)
                message = f"recv() or discard() has taken some of the send to {named}"
                raise NoAsyncCallError(message, "result")
        if self._group.wait(parts, timeout):  # type: ignore[arg-type]
            raise self._drop_failed(parts)
        of_env = self.of_env
        for part in parts:
            if self._answered.pop(part, True):
                self._ready -= part.remaining
            part.remaining = 0
            for env_id in part.part.env_ids:
                del of_env[env_id]
        return parts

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

    def _whole_send(self, subset: EnvSubset) -> list[SentPart]:
        """Return the parts of the send that was given these environments, if all are in flight."""
        parts: list[SentPart] = []
        for own in subset.parts:
            part = self.of_env.get(own.env_ids[0])
            if not part or part.remaining != len(own.env_ids):
                return []
            if part.number != parts[0].number if parts else part.sent.env_ids != subset.env_ids:
                return []
            parts.append(part)
        return parts

    def _has_ready(self, count: int) -> bool:
        """Queue what has been answered. Return whether `count` are ready, or any has failed."""
        if len(self._queue) > 2 * len(self._group.partition.worker_of):
            self._queue = [it for it in self._queue if self._holds(it[3], it[2])]
            heapify(self._queue)
        for part in [it for it in self._answered if not it.error]:
            del self._answered[part]
            self._ready += part.remaining
            for place in _places(part):
                heappush(self._queue, place)
        return self._ready >= count or bool(self._answered)

    def _holds(self, part: SentPart, at: int) -> bool:
        return self.of_env.get(part.part.env_ids[at]) is part

    def _drop_failed(self, parts: Iterable[SentPart]) -> BaseException:
        """Return the first error among these parts, and end the flight of all that it has cost."""
        failed = [part for part in parts if part.error]
        error = min(failed, key=lambda part: (part.number, part.part.positions[0])).error
        assert error is not None
        for part in [it for it in self._answered if it.error is error]:
            self.remove([it for it in part.part.env_ids if self.of_env.get(it) is part])
        return error


def _places(part: SentPart) -> list[tuple[int, int, int, SentPart]]:
    return [(part.number, position, at, part) for at, position in enumerate(part.part.positions)]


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
