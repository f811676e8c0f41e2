"""Runs one shard in the calling process, where a debugger can follow it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from stepwell._schema.snapshot import snapshot
from stepwell._schema.table import Schema
from stepwell._shard.instance import Builder
from stepwell._shard.messages import Loose, Parcel, Reply, Request, ShardSpec, read_raw_step
from stepwell._shard.progress import Progress
from stepwell._shard.shard import Host, Shard
from stepwell._transport.base import CUT_SHORT
from stepwell._transport.process.helper import Helpers
from stepwell._transport.process.transport import ProcessTransport
from stepwell._transport.threads import on_thread


@dataclass(frozen=True)
class _Copied:
    """Keeps a value from its sender and its receivers alike, as pickling would."""

    value: Any

    def open(self) -> Any:
        return snapshot(self.value)


class InlineWorker:
    window = 1

    def __init__(self, spec: ShardSpec, helpers: Helpers | None) -> None:
        self.progress = Progress()
        self.progress.clear()
        builder = Builder(spec.rules.vector_rewards)
        build = helpers or (partial(on_thread, builder) if spec.rules.prefetch else builder)
        self._shard: Shard | None = Shard(spec, Host(self.progress, build, memoryview))
        self._posted = 0
        self._reply: Any = ()

    def post(self, number: int, payload: Any) -> None:
        if number < self._posted or self._shard is None:
            return
        self._posted, self._reply = number + 1, CUT_SHORT
        request = read_raw_step(payload) if type(payload) is bytes else payload
        writes_rows = request[0] in ("step", "reset")
        try:
            reply = self._shard.handle(request)
        except BaseException:
            if writes_rows:
                self._shard.take_back(request[1])
            raise
        # Infos may hold objects that their environments go on to change.
        if writes_rows and reply and reply[0] and reply[0][0]:
            reply = (snapshot(reply[0][0]), *reply[0][1:]), reply[1]
        self._reply = reply or ()

    def reply(self, number: int, spin: bool) -> Any:
        return self._reply if number < self._posted else None

    def death(self) -> None:
        return None

    def current_call(self, awaited: int, now: float) -> tuple[None, float]:
        return None, 0.0

    def stack(self) -> str:
        return ""

    def interrupt(self) -> None:
        """No call is ever running while the pool is."""

    def halt(self) -> None:
        """It can neither die nor be timed."""

    def dismiss(self, grace: float) -> None:
        self._shard = None


class InlineTransport:
    def __init__(
        self, processes: ProcessTransport | None = None, helpers: Helpers | None = None
    ) -> None:
        """With both, each instance has a process, and gets its values as a worker would."""
        self._processes = processes
        self._helpers = helpers

    def wrap(self, value: Any) -> Parcel:
        return self._processes.wrap(value) if self._processes else _Copied(snapshot(value))

    def wrap_factory(self, factory: Any) -> Parcel:
        return self._processes.wrap_factory(factory) if self._processes else Loose(factory)

    def start(self, index: int, spec: ShardSpec) -> InlineWorker:
        return InlineWorker(spec, self._helpers)

    def allocate(self, schema: Schema) -> tuple[memoryview, Any]:
        buffer = bytearray(schema.nbytes)
        return memoryview(buffer), buffer

    def encode(self, request: Request) -> Any:
        return request

    encode_builtin = encode

    def decode(self, reply: Reply) -> Reply:
        return reply

    def flush(self) -> None:
        """Posting has already run the request."""

    def wait(self, awaited: Sequence[tuple[Any, int]], seconds: float) -> None:
        """Every reply is there as soon as its request is posted."""

    def close(self) -> None:
        for holder in filter(None, [self._processes, self._helpers]):
            holder.close()
