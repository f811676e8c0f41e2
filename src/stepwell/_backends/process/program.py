"""What a pool's worker process runs."""

import atexit
from dataclasses import dataclass
from functools import partial

from stepwell._backends import pickling, wire
from stepwell._backends.context import outbox
from stepwell._backends.context.state import CallerState
from stepwell._backends.process.features import has_fast_link
from stepwell._backends.process.instance_processes import InstanceProcesses
from stepwell._backends.process.launch import Launcher
from stepwell._backends.process.link import ServerEnd
from stepwell._backends.process.serve import Handler
from stepwell._backends.wakeup import Wakeup
from stepwell._envs.builder import Builder
from stepwell._envs.global_generators import GlobalGenerators
from stepwell._envs.sharing.check import SharingCheck
from stepwell._protocol.config import WorkerSpec
from stepwell._protocol.replies import Reply
from stepwell._protocol.status import NUDGED, REQUEST, Status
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

            return Dispatcher(self.spec, partial(_wait_for_news, link, status), True).handle

        def answer_partly(reply: Reply) -> None:
            link.answer_partly(wire.encode_reply(reply))

        host = partial(WorkerHost, status, open_table=link.open_table, answer_partly=answer_partly)
        if self.spec.config.isolates(self.spec.block):
            # Where there is no fast link, as on macOS, system libraries may not survive a fork.
            state = None if has_fast_link() else CallerState.installed
            launcher = Launcher(None if state else "fork", state)
            atexit.register(launcher.close)
            instances = InstanceProcesses(self.spec.config, launcher, outbox.pass_on)
            return Worker(self.spec, host(instances)).handle
        if self.core is not None:
            link.wait_on(self.core)
        shares_process = len(self.spec.block) > 1
        generators = GlobalGenerators(watched=shares_process)
        check = SharingCheck(generators) if shares_process else None
        on_built = check.after_construction if check else None
        build = Builder(self.spec.config.vector_rewards, generators, pickling.clone, on_built)
        return Worker(self.spec, host(build, sharing_check=check)).handle


def _wait_for_news(link: ServerEnd, status: Status, wakeup: Wakeup, seconds: float) -> bool:
    """Sleep unless a later command is waiting, and return whether one is."""
    if status.words[NUDGED] <= status.words[REQUEST]:
        link.wait_for_nudge(wakeup, seconds)
    return status.words[NUDGED] > status.words[REQUEST]
