"""Shows a pool the workers on every node as if they were its own."""

import itertools
import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import ray

from stepwell._schema.table import Schema
from stepwell._shard.messages import Parcel, Request, ShardSpec
from stepwell._transport import pickling
from stepwell._transport.ray.cluster import Cluster
from stepwell._transport.ray.mirror import Mirror
from stepwell._transport.ray.remote import RemoteNode, RemoteWorker

_WAIT_IF_OTHERS_REMAIN = 1.0


class RayTransport:
    def __init__(
        self,
        options: Mapping[str, Any],
        context: str | None,
        workers: int | None,
        num_envs: int,
        heartbeat: float,
    ) -> None:
        """`workers=None` takes every CPU that is free."""
        self._cluster = cluster = Cluster(options, context, heartbeat)
        try:
            self.workers = min(workers or cluster.free_cpus() or 1, num_envs)
            shares = cluster.place(self.workers, cluster.wait)
        except BaseException:
            cluster.leave()
            raise
        self._nodes = list(shares)
        self._homes = [node for node, count in shares.items() for _ in range(count)]
        self._keys = itertools.count()
        self._mirror = Mirror()
        self.decode = pickle.loads

    def wrap(self, value: Any) -> Parcel:
        return pickling.Pickled(pickling.for_worker(value))

    def wrap_factory(self, factory: Any) -> Parcel:
        return pickling.pickled_factory(factory, "Create such objects inside the factory.")

    def start(self, index: int, spec: ShardSpec) -> RemoteWorker:
        key = next(self._keys)
        while True:
            if not self._homes[index].reachable():
                self._rehouse(self._homes[index])
            node = self._homes[index]
            node.ask("start", key, index, spec)
            if node.reachable():
                return RemoteWorker(node, key, spec.block, self._mirror)

    def allocate(self, schema: Schema) -> tuple[memoryview, Any]:
        return self._mirror.allocate(schema), None

    def encode(self, request: Request) -> Any:
        return *_address(request), pickling.for_worker(request)

    def encode_builtin(self, request: Request) -> Any:
        return *_address(request), pickle.dumps(request, pickle.HIGHEST_PROTOCOL)

    def flush(self) -> None:
        for node in self._nodes:
            node.flush()

    def wait(self, awaited: Sequence[tuple[RemoteWorker, int]], seconds: float) -> None:
        wanted: dict[RemoteNode, dict[int, int]] = {}
        for worker, number in awaited:
            if number in worker.answers or worker.death():
                return
            wanted.setdefault(worker.node, {})[worker.key] = number
        for node, numbers in wanted.items():
            node.listen(numbers)
        by_call = {node.calls[0]: node for node in wanted if node.calls}
        if len(by_call) == 1:
            by_call.popitem()[1].receive(seconds)
        elif by_call:
            ready, others = ray.wait(list(by_call), timeout=seconds)
            if ready:
                ready += ray.wait(others, num_returns=len(others), timeout=0)[0]
            for call, node in by_call.items():
                if call in ready:
                    node.receive(seconds)
                elif not ready:
                    node.silence += seconds

    def close(self) -> None:
        for node in self._nodes:
            node.close()
        self._mirror.clear()
        self._cluster.leave()

    def _rehouse(self, lost: RemoteNode) -> None:
        """Finds its workers new nodes if there are any, and otherwise crowds those that remain."""
        if not ray.is_initialized():
            raise RuntimeError("Ray has been shut down")
        homeless = [index for index, node in enumerate(self._homes) if node is lost]
        remaining = [node for node in self._nodes if node.reachable()]
        wait = _WAIT_IF_OTHERS_REMAIN if remaining else self._cluster.wait
        shares: dict[RemoteNode, int] = {}
        with suppress(*[RuntimeError] if remaining else []):
            taken = [node.node_id for node in remaining]
            shares = self._cluster.place(len(homeless), wait, avoid=taken, fewer=True)
        self._nodes = remaining + list(shares)
        vacancies = [node for node, count in shares.items() for _ in range(count)]
        for index in homeless:
            emptiest = min(self._nodes, key=self._homes.count)
            self._homes[index] = vacancies.pop() if vacancies else emptiest


def _address(request: Request) -> tuple[str, list[int] | None]:
    """What a node must know of a request in order to send the right rows back."""
    return request[0], request[1] if request[0] in ("step", "reset") else None
