"""The Ray backend, which presents the workers on every node to a pool like local ones."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import ray

from stepwell._backends import factories, pickling, wire
from stepwell._backends.context.listener import CallerListener
from stepwell._backends.multiplexer import HostedWorker, Multiplexer
from stepwell._backends.ray.cluster import Cluster
from stepwell._backends.ray.node import NodeCommand
from stepwell._backends.ray.remote import RemoteNode
from stepwell._backends.wakeup import Wakeup
from stepwell._protocol.commands import Command, WritesRows
from stepwell._protocol.config import WorkerSpec
from stepwell._protocol.payloads import Payload

_WAIT_IF_OTHERS_REMAIN = 1.0
_WAKEUP_SECONDS = 0.005  # Ray's waits can't include a descriptor.


def _encode(command: Command) -> NodeCommand:
    message = wire.encode_command(command)
    return (
        (message, True, command.rows) if isinstance(command, WritesRows) else (message, False, None)
    )


class RayBackend(Multiplexer):
    """The `Backend` for `backend="ray"`, with an actor on each node that it uses.

    `workers=None` takes every CPU that is free. `heartbeat` is the longest that an actor waits for
    its workers before it reports, in seconds.
    """

    def __init__(
        self,
        options: Mapping[str, Any],
        context: str | None,
        workers: int | None,
        num_envs: int,
        heartbeat: float,
    ) -> None:
        super().__init__(_encode)
        self._cluster = cluster = Cluster(options, context, heartbeat)
        try:
            self.workers = min(workers or cluster.free_cpus() or 1, num_envs)
            shares = cluster.place(self.workers, cluster.wait)
        except BaseException:
            cluster.leave()
            raise
        self._nodes = list(shares)
        self._node_of = [node for node, count in shares.items() for _ in range(count)]
        self.decode = wire.decode_reply
        self.listener = CallerListener("they run on Ray")
        self.wrap_factory = factories.Sender("Create such objects inside the factory.")

    def wrap(self, value: Any) -> Payload:
        return pickling.Pickled.of(value)

    def start(self, index: int, spec: WorkerSpec) -> HostedWorker:
        """Start a worker on its node, or on another if that one has been lost."""
        while True:
            if not self._node_of[index].reachable():
                self._move_workers_of(self._node_of[index])
            node = self._node_of[index]
            worker = HostedWorker(self, node, index, spec.block, (index, spec))
            if node.reachable():
                return worker

    def split_workers(self, former: Sequence[int]) -> None:
        self._node_of = [self._node_of[index] for index in former]
        self.workers = len(former)
        for node in self._nodes:
            node.ask("expect", self._node_of.count(node))

    def flush(self) -> None:
        for node in self._nodes:
            node.flush()

    def wait(
        self,
        awaited: Iterable[tuple[Any, int]],
        seconds: float,
        wakeup: Wakeup | None = None,
    ) -> None:
        if wakeup:
            seconds = min(seconds, _WAKEUP_SECONDS)
        wanted: dict[RemoteNode, dict[int, int]] = {}
        for worker, number in awaited:
            if worker.replies or worker.own_death or worker.host.loss:
                return
            wanted.setdefault(worker.host, {})[worker.key] = number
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
        self.local_copy.clear()
        self._cluster.leave()

    def _move_workers_of(self, lost: RemoteNode) -> None:
        """Assign a lost node's workers to new nodes, or else to the emptiest that remain."""
        if not ray.is_initialized():
            raise RuntimeError("Ray has been shut down")
        displaced = [index for index, node in enumerate(self._node_of) if node is lost]
        remaining = [node for node in self._nodes if node.reachable()]
        wait = _WAIT_IF_OTHERS_REMAIN if remaining else self._cluster.wait
        shares: dict[RemoteNode, int] = {}
        with suppress(*[RuntimeError] if remaining else []):
            taken = [node.node_id for node in remaining]
            shares = self._cluster.place(len(displaced), wait, avoid=taken, fewer=True)
        self._nodes = remaining + list(shares)
        free_places = [node for node, count in shares.items() for _ in range(count)]
        for index in displaced:
            emptiest = min(self._nodes, key=self._node_of.count)
            self._node_of[index] = free_places.pop() if free_places else emptiest
