"""Runs each shard in a child process."""

import os
import pickle
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from stepwell._schema.table import Schema
from stepwell._shard.global_generators import GlobalGenerators
from stepwell._shard.instance import Builder
from stepwell._shard.messages import Loose, Parcel, ShardSpec
from stepwell._shard.packing_watch import PackingWatch
from stepwell._shard.progress import Progress
from stepwell._shard.shard import Host, Shard
from stepwell._transport import pickling, registry
from stepwell._transport.process.child import Child, new_medium
from stepwell._transport.process.helper import Helpers
from stepwell._transport.process.link import ServerEnd, Spin, sleep_until_reply
from stepwell._transport.process.serve import Handler


@dataclass(frozen=True)
class _ShardService:
    spec: ShardSpec
    registered: dict[str, pickling.Pickled]
    core: int | None

    def open(self, link: ServerEnd, progress: Progress) -> Handler:
        registry.install(self.registered)
        if self.spec.rules.isolates(self.spec.block):
            helpers = Helpers(self.spec.rules)
            return Shard(self.spec, Host(progress, helpers, link.open_table)).handle
        packed = len(self.spec.block) > 1
        generators = GlobalGenerators(watched=packed)
        watch = PackingWatch(generators) if packed else None
        build = Builder(self.spec.rules.vector_rewards, generators, pickling.clone)

        def open_table(handle: Any) -> memoryview:
            # Only now, so that threads and processes that constructors start have every core.
            if self.core is not None:
                with suppress(OSError):
                    os.sched_setaffinity(0, {self.core})
            return link.open_table(handle)

        return Shard(self.spec, Host(progress, build, open_table, watch)).handle


class ProcessTransport:
    def __init__(self, context: str | None, workers: int, usable_cores: int) -> None:
        self._context = context
        self._spins = workers <= usable_cores
        # Left alone, the scheduler often keeps two spinning workers on one core. Pinning needs a
        # worker for every core: then several pools on one machine still load all cores evenly.
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        self._cores = cores if self._spins and len(cores) == workers else None
        self._registered = {} if context == "fork" else registry.export()
        self._medium = new_medium()
        self.encode = pickling.for_worker
        self.encode_builtin = partial(pickle.dumps, protocol=pickle.HIGHEST_PROTOCOL)
        self.decode = pickle.loads

    def wrap(self, value: Any) -> Parcel:
        return pickling.Pickled(pickling.for_worker(value))

    def wrap_factory(self, factory: Any) -> Parcel:
        if self._context == "fork":
            return Loose(factory)
        advice = (
            'Create such objects inside it, or pass context="fork" for workers to inherit them.'
        )
        return pickling.pickled_factory(factory, advice)

    def start(self, index: int, spec: ShardSpec) -> Child:
        service = _ShardService(spec, self._registered, self._cores[index] if self._cores else None)
        spin = Spin.PATIENTLY if self._spins else Spin.BRIEFLY
        isolates = spec.rules.isolates(spec.block)
        return Child(service, self._medium, self._context, Spin.NEVER if isolates else spin)

    def allocate(self, schema: Schema) -> tuple[memoryview, Any]:
        return self._medium.allocate(schema.nbytes)

    def flush(self) -> None:
        self._medium.flush()

    def wait(self, awaited: Sequence[tuple[Child, int]], seconds: float) -> None:
        sleep_until_reply([(child.link, number) for child, number in awaited], seconds)

    def close(self) -> None:
        self._medium.close()
