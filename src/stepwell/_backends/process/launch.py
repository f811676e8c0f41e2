"""Starts a pool's worker processes, each in the context that the caller had at the outset."""

import multiprocessing
import os
import pickle
import uuid
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Protocol, Self

from stepwell._backends import pickling
from stepwell._backends.context.state import CallerState
from stepwell._backends.process import (
    fork_safety,
    job_signals,
    limits,
    maths_threads,
    process_tree,
    serve,
)
from stepwell._backends.process.features import has_fast_link
from stepwell._backends.process.fork_server import ServedProcess
from stepwell._backends.process.interpreter import CommandLine, Interpreter
from stepwell._backends.process.link import ClientEnd, LinkFactory, Spin
from stepwell._backends.process.template import Template
from stepwell._backends.process.watchdog import Watchdog
from stepwell._errors import log
from stepwell._protocol.status import Status

FORKS = "template", "fork"
"""The methods whose processes inherit the caller's memory."""

_MPI_PREFIXES = "OMPI_", "PMI_"
"""A process that has these variables takes itself for a rank of the caller's job, and hangs."""

_closed_in_forks: weakref.WeakSet[Any] = weakref.WeakSet()


def _close_in_fork() -> None:
    """Close links and watchdog pipes in a fork, where they would hide the client's death."""
    for each in list(_closed_in_forks):
        each.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_fork)


class Process(Protocol):
    """The part of `multiprocessing.Process` that is needed."""

    @property
    def pid(self) -> Any: ...

    @property
    def exitcode(self) -> int | None: ...

    def join(self, timeout: float) -> None: ...

    def kill(self) -> None: ...

    def close(self) -> None: ...


class Launched(NamedTuple):
    """A process that has been started, its link, and the name that marks its process tree."""

    process: Process
    link: ClientEnd
    tree_name: str


def new_link_factory() -> LinkFactory:
    """Return a factory of rings if this system can run them, and otherwise one of pipes."""
    if has_fast_link():
        from stepwell._backends.process.ring import RingFactory

        return RingFactory()
    from stepwell._backends.process.pipe import PipeFactory

    return PipeFactory()


class Launcher:
    """Starts processes by `method`: "template", "fresh" or one of `multiprocessing`'s.

    `state` is what they are to take over from the caller. Forks need none.

    Attributes:
        starts: By environment, how many processes have been started for it.
    """

    def __init__(self, method: str, state: CallerState | None) -> None:
        self.method = method
        self._state = state
        self._command = CommandLine()
        self._authkey = bytes(multiprocessing.current_process().authkey)
        self._directory = None
        with suppress(FileNotFoundError):  # It has been removed.
            self._directory = os.getcwd()
        self._variables = {k: v for k, v in os.environ.items() if not k.startswith(_MPI_PREFIXES)}
        if method in ("template", "fresh"):
            self._variables |= maths_threads.defaults(self._variables)
        self._watchdog: Watchdog | Template | None = None
        self.starts: Counter[int] = Counter()
        with limits.starting_workers():
            self.links = new_link_factory()

    @classmethod
    def within_worker(cls) -> Self:
        """Return a launcher for a worker that has built nothing, and so is safe to fork."""
        # Where there is no fast link, as on macOS, system libraries may not survive a fork.
        if has_fast_link():
            return cls("template", None)
        return cls("fresh" if CallerState.installed else "fork", CallerState.installed)

    def prepare(self) -> None:
        """Fork the template now, if there is to be one, and not at the first `start`."""
        if self.method == "template":
            with limits.starting_workers():
                self._running_watchdog(may_go_unused=True)

    def start(self, program: serve.Program, block: range, spin: Spin) -> Launched:
        """Start a process that serves `program` for `block`, and have the watchdog watch it."""
        name = uuid.uuid4().hex
        variables = process_tree.marked(self._variables, name)
        inherited = program if self.method == "fork" else None
        payload = None if inherited else pickling.Pickled.of(program)
        start_up = serve.StartUp(
            name, self._directory, variables, self._authkey, self._state, payload, len(block) == 1
        )
        with limits.starting_workers(), ExitStack() as undo:
            watchdog = self._running_watchdog()
            near, far = multiprocessing.Pipe()
            undo.callback(near.close)
            with far:
                link = self.links.connect(near, pickle.dumps(start_up), spin)
                undo.callback(link.close)
                _closed_in_forks.add(link)
                Status(link.status_buffer).clear()
                process: Process
                if isinstance(watchdog, Template):
                    process = watchdog.start(far, name, (block.start, self.starts[block.start]))
                else:
                    process = self._start_process(far, variables, inherited)
                    watchdog.watch(process.pid, name)
            undo.pop_all()
        self.starts[block.start] += 1
        return Launched(process, link, name)

    def forks_caller(self) -> bool:
        """Return whether the next `start` would fork this process."""
        has_no_template = isinstance(self._watchdog, Template) and self._watchdog.is_gone()
        return self.method == "fork" or has_no_template

    def forget(self, pid: int) -> None:
        """Stop watching a worker that has been ended, since another process may get its pid."""
        if self._watchdog:
            self._watchdog.forget(pid)

    def close(self) -> None:
        watchdog, self._watchdog = self._watchdog, None
        self.links.close()
        if watchdog:
            watchdog.close()

    def _running_watchdog(self, may_go_unused: bool = False) -> Watchdog | Template:
        """Return the watchdog, which for forks is their template, and start it if need be."""
        if isinstance(self._watchdog, Template) and self._watchdog.is_gone():
            if obstacle := fork_safety.obstacle():
                raise RuntimeError(f"the workers' template was killed, and since then {obstacle}")
            log.warning("The workers' template was killed, and is forked anew from this process.")
            lost, self._watchdog = self._watchdog, None
            lost.close()
        if self._watchdog is None:
            with job_signals.blocked():  # They stay so, as it must outlive a caller that they end.
                forks = self.method == "template"
                self._watchdog = Template(may_go_unused) if forks else Watchdog(self.links.folder)
            _closed_in_forks.add(self._watchdog.pipe)
        return self._watchdog

    def _start_process(
        self, connection: Connection, variables: dict[str, str], inherited: serve.Program | None
    ) -> Process:
        if self.method == "fresh":
            assert self._state is not None
            variables = {"PYTHONHASHSEED": str(self._state.hash_seed)} | variables
            with job_signals.blocked():
                return Interpreter(self._command, self._directory, variables, connection)
        starter: Any = multiprocessing.get_context(self.method)
        process = starter.Process(target=serve.main, args=(connection, inherited), daemon=True)
        # A fork server would pass a blocked signal on to the user's own processes.
        shield = nullcontext if self.method == "forkserver" else job_signals.blocked
        with shield(), _without_mpi():  # "spawn" runs the script's imports before any code of ours.
            process.start()
        # At its exit, any fork of this process would terminate the daemons that are listed here.
        multiprocessing.process._children.discard(process)  # type: ignore[attr-defined]
        started: Process = ServedProcess(process) if self.method == "forkserver" else process
        return started


@contextmanager
def _without_mpi() -> Iterator[None]:
    """Remove MPI's variables from this process's environment during the `with` body."""
    hidden = {k: os.environ.pop(k) for k in list(os.environ) if k.startswith(_MPI_PREFIXES)}
    try:
        yield
    finally:
        os.environ.update(hidden)
