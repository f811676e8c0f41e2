"""Creates a pool's `Worker`, or its `Dispatcher` of subworkers, in a worker process."""

import atexit
from dataclasses import dataclass
from functools import partial

from stepwell._backends import wire
from stepwell._backends.context import outbox
from stepwell._backends.process import maths_threads
from stepwell._backends.process.allowance import available_memory
from stepwell._backends.process.instance_processes import InstanceProcesses
from stepwell._backends.process.launch import Launcher
from stepwell._backends.process.link import ServerEnd
from stepwell._backends.process.serve import Handler
from stepwell._backends.wakeup import Wakeup
from stepwell._protocol.config import WorkerConfig, WorkerSpec
from stepwell._protocol.replies import Reply
from stepwell._protocol.status import NEXT_REQUEST, REQUEST, Status
from stepwell._worker.envs.builder import Builder
from stepwell._worker.envs.global_generators import GlobalGenerators
from stepwell._worker.envs.sharing.check import SharingCheck
from stepwell._worker.worker import Worker, WorkerHost


@dataclass(frozen=True)
class WorkerProgram:
    """What a pool's worker process runs: a `Worker` for one block, waiting on `core` if given."""

    spec: WorkerSpec
    core: int | None

    def open(self, link: ServerEnd, status: Status) -> Handler:
        """Create the worker in its own process, and return the function that runs its commands."""

        if self.spec.config.subworkers:
            from stepwell._backends.subworkers.dispatcher import Dispatcher

            maths_threads.prepare_for_threads()
            return Dispatcher(self.spec, partial(_wait_for_reports, link, status), True).handle

        def answer_partly(reply: Reply) -> int:
            link.answer_partly(message := wire.encode_reply(reply))
            return len(message)

        host = partial(
            WorkerHost,
            status,
            open_table=link.open_table,
            open_store=link.open_store,
            answer_partly=answer_partly,
            channel=link.channel,
            notices_due=outbox.due,
        )
        config, block = self.spec.config, self.spec.block
        if config.isolates(block):
            instances = _OwnProcesses(config)
            return Worker(self.spec, host(instances, streams=GlobalGenerators())).handle
        apart = _OwnProcesses(config) if config.may_split_workers and len(block) > 1 else None
        if self.core is not None:
            link.wait_on(self.core)
        streams = GlobalGenerators()
        builder = Builder(config.vector_rewards, streams)
        check = SharingCheck(self.spec, builder, streams, apart, status) if apart else None
        build = check.build if check else builder
        return Worker(self.spec, host(build, streams=streams, sharing_check=check)).handle


class _OwnProcesses(InstanceProcesses):
    """Starts processes with the modules as they are now, until it is closed or the worker ends."""

    available_memory = staticmethod(available_memory)

    def __init__(self, config: WorkerConfig) -> None:
        super().__init__(config, launcher := Launcher.within_worker(), outbox.pass_on)
        atexit.register(launcher.close)
        launcher.prepare()

    def close(self) -> None:
        atexit.unregister(self._launcher.close)
        self._launcher.close()


def _wait_for_reports(link: ServerEnd, status: Status, wakeup: Wakeup, seconds: float) -> bool:
    """Sleep unless a later command is waiting, and return whether one is."""
    if status.words[NEXT_REQUEST] <= status.words[REQUEST]:
        link.wait_for_client(wakeup, seconds)
    return status.words[NEXT_REQUEST] > status.words[REQUEST]
