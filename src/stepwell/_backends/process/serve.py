"""Runs a child process: sets it up, answers requests, and ends it when its client has gone."""

import atexit
import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import util
from multiprocessing.connection import Connection
from typing import Any, Protocol

from stepwell._backends import factories, wire
from stepwell._backends.context import outbox
from stepwell._backends.context.state import CallerState
from stepwell._backends.main_thread import MainThread
from stepwell._backends.process import descriptors, job_signals, maths_threads, process_tree
from stepwell._backends.process.link import ServerEnd
from stepwell._backends.process.notice_queue import NoticeQueue
from stepwell._protocol.commands import Close
from stepwell._protocol.deadlines import Stage
from stepwell._protocol.payloads import Payload
from stepwell._protocol.replies import ANSWERED, Failure, Notices, Reply
from stepwell._protocol.status import (
    ACTIVITY,
    CLOSING,
    IDLE,
    REQUEST,
    SIGNAL,
    STOP_ROLLOUTS,
    Status,
)
from stepwell._worker.envs.exits import Interrupted, as_failure

HAS_SIGNALS = hasattr(signal, "SIGUSR2")
"""On Windows, sending a signal ends the process. There a thread looks for one in `SIGNAL`."""
DUMP_SIGNAL = (
    getattr(signal, "SIGRTMAX", 0) - 1
    if hasattr(signal, "SIGRTMAX")
    else getattr(signal, "SIGUSR2", -1)
)
"""Makes a worker dump its stack. Where possible, it is a signal that no scheduler sends."""

_SIGNAL_POLL_SECONDS = 0.1
_ORPHAN_GRACE = 2.0
_ORPHANED = 2
"""The value of the status word `CLOSING` once the client has gone."""

Handler = Callable[[Any], Reply | None]


class Program(Protocol):
    """Gives a child process the function that answers its commands, of which `Close` is last."""

    def open(self, link: ServerEnd, status: Status) -> Handler: ...


@dataclass
class StartUp:
    """All that a new child process is told before its first request."""

    tree_name: str
    directory: str | None
    variables: dict[str, str]
    authkey: bytes
    state: CallerState | None
    program: Payload | None
    """`None` where a fork inherits it."""
    has_one_env: bool


def main(connection: Connection, inherited: Program | None = None) -> None:
    """Serve a client over `connection`, from this process's start to its end."""
    signal.signal(signal.SIGINT, lambda number, frame: None)
    job_signals.ignore_here()
    if inherited:
        descriptors.keep_all()
    try:
        link: ServerEnd = connection.recv()(connection)
    except (EOFError, ConnectionError):
        return
    status = Status(link.status_buffer)
    start_up: StartUp = pickle.loads(link.take_deposit())
    if inherited:
        atexit._clear()  # Those are the caller's.
        atexit.register(util._exit_function)  # type: ignore[attr-defined]
    factories.allow_writing(start_up.has_one_env)
    _take_over_context(start_up, link, status)
    _set_up_process(start_up, link, status)
    program: Any = start_up.program.open() if start_up.program else inherited
    start_up.program = None  # It may hold a second copy of large arrays.
    try:
        with MainThread() as main_thread:
            serving = _serve(link, program.open(link, status), status)
        main_thread.run(partial(next, serving), status)
        _finish_work(link, status)
        next(serving, None)
    finally:
        process_tree.end_own_descendants()
    if status.words[CLOSING] == _ORPHANED:
        _end_process_tree(start_up)


def _take_over_context(start_up: StartUp, link: ServerEnd, status: Status) -> None:
    """Take on the caller's directory, variables and state, and send it this process's logs."""
    if start_up.directory:
        os.chdir(start_up.directory)
    for name in os.environ.keys() - start_up.variables.keys():
        del os.environ[name]
    os.environ.update({k: v for k, v in start_up.variables.items() if os.environ.get(k) != v})
    multiprocessing.current_process().authkey = start_up.authkey
    outbox.connect(NoticeQueue(link.notice_buffer).put, link.take_deposit, status)
    if start_up.state:
        start_up.state.install()


def _set_up_process(start_up: StartUp, link: ServerEnd, status: Status) -> None:
    """Set up stack dumps and interrupts, and start the thread that watches the client."""
    process_tree.lead_group()
    maths_threads.limit_here()
    multiprocessing.current_process().daemon = False  # Or environments could start no processes.
    faulthandler.enable(link.dump_descriptor, all_threads=False)
    if HAS_SIGNALS:
        faulthandler.register(DUMP_SIGNAL, link.dump_descriptor, all_threads=False)
    signal.set_wakeup_fd(-1)
    words = status.words

    def interrupt(number: int, frame: Any) -> None:
        if words[CLOSING] and words[ACTIVITY] != IDLE:
            raise Interrupted

    def watch_client() -> None:
        while not link.wait_for_hangup(None if HAS_SIGNALS else _SIGNAL_POLL_SECONDS):
            if number := words[SIGNAL]:
                words[SIGNAL] = 0
                _deliver(number, link)
        words[CLOSING], words[STOP_ROLLOUTS] = _ORPHANED, True
        busy = words[ACTIVITY] != IDLE
        link.stop()
        if busy:
            _deliver(signal.SIGINT, link)
        time.sleep(_ORPHAN_GRACE)
        _end_process_tree(start_up)

    signal.signal(signal.SIGINT, interrupt)
    threading.Thread(target=watch_client, name="stepwell-watch-client", daemon=True).start()


def _deliver(number: int, link: ServerEnd) -> None:
    """Give the main thread a signal, from another thread."""
    main_thread = threading.main_thread().ident or 0
    if HAS_SIGNALS:
        signal.pthread_kill(main_thread, number)
    elif number == DUMP_SIGNAL:
        frame: Any = sys._current_frames()[main_thread]
        while frame:
            code, line, frame = frame.f_code, frame.f_lineno, frame.f_back
            text = f'  File "{code.co_filename}", line {line} in {code.co_name}\n'
            os.write(link.dump_descriptor, text.encode())
    else:
        signal.raise_signal(number)


def _finish_work(link: ServerEnd, status: Status) -> None:
    """Wait for threads and run exit handlers, as Python does at its exit, then wait for processes.

    Done before the last reply, the caller can time it, and processes that those need still run.
    """
    with suppress(Interrupted):
        try:
            status.begin(0, Stage.EXIT)
            threading._shutdown()  # type: ignore[attr-defined]
        finally:
            status.begin(0, Stage.EXIT)
            atexit._run_exitfuncs()
        if process_tree.descendants(os.getpid()):
            status.begin(0, Stage.EXIT)
            descriptors.close_pipes({link.connection.fileno()})
            process_tree.wait_for_descendants()
    status.words[ACTIVITY] = IDLE


def _end_process_tree(start_up: StartUp) -> None:
    """Kill all that this process started, and exit, since no client is left to do that."""
    process_tree.kill_descendants(os.getpid())
    process_tree.kill_remains({os.getpid(): start_up.tree_name})
    os._exit(1)


def _serve(link: ServerEnd, handle: Handler, status: Status) -> Iterator[None]:
    """Answer commands until `Close`, or until the client has gone.

    It yields once, before any last answer, so that the main thread can finish the process's work.
    """
    words, decode, request, answer = status.words, wire.decode_command, link.request, link.answer
    number, notices_are_due = 0, outbox.due
    while (message := request(number, True)) and words[CLOSING] != _ORPHANED:
        words[REQUEST] = number
        command = None
        try:
            command = decode(message)
            reply = handle(command)
            words[ACTIVITY] = IDLE
        except Interrupted:
            words[ACTIVITY], reply = IDLE, None
        except BaseException as raised:
            reply = Reply(None, [Failure(None, None, as_failure(raised))])
            words[ACTIVITY] = IDLE
        if closing := type(command) is Close:
            yield
        number = words[REQUEST]  # The handler may have gone on to later requests.
        if notices_are_due and reply is not ANSWERED:
            reply = reply or Reply(None)
            reply.events = [Notices(outbox.flush()), *reply.events]
        if reply is not ANSWERED:
            answer(number, b"" if reply is None else wire.encode_reply(reply))
        if closing:
            return
        number += 1
    handle(Close())
    yield
