"""Forks workers from a template: a fork of the caller, which also cleans up if that dies.

The template stays as the caller was when the pool was built, so a replacement is built as the first
worker was. It runs no environment and has no threads, so forking it is always safe.
"""

import ctypes
import errno
import os
import pickle
import signal
import socket
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import psutil

from stepwell._backends.process import fork_safety, job_signals, process_tree, serve, watchdog
from stepwell._backends.process.descriptors import make_private, open_now, read_only
from stepwell._backends.process.inheritance import Inheritance
from stepwell._backends.process.link import readable
from stepwell._protocol.shutdown import GRACE

_LONGEST_START_SECONDS = 60
_SET_NAME, _SET_CHILD_SUBREAPER = 15, 36
_MESSAGE_BYTES = 4096
_UNKNOWN_STATUS = 255


class Template:
    """Forks the template, asks it for workers, and learns from it how they ended.

    One that `may_go_unused` touches no memory until it is first asked, and so costs little.
    """

    def __init__(self, may_go_unused: bool = False) -> None:
        inheritance = None if may_go_unused else Inheritance()
        self.pipe, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
        """The socket to the template. A fork that kept it open would hide this process's death."""
        self._heard: dict[Any, Any] = {}
        """By a worker's name its pid, and by its pid its exit status."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self.pipe.setblocking(True)
            far.setblocking(True)
            self._pid = fork_safety.fork()
            if not self._pid:
                _run(self._serve, far, inheritance, mask)
        except BaseException:
            self.pipe.close()
            raise
        finally:
            far.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._is_gone = False
        if may_go_unused:  # It has yet to make its offsets private, so this process must.
            make_private(set(open_now()) - read_only())

    def is_gone(self) -> bool:
        self._listen(0)
        return self._is_gone

    def start(self, connection: Connection, name: str, stream: Sequence[int]) -> "Fork":
        """Fork a worker that serves `connection`, and whose generators get the key `stream`."""
        self._tell(("start", name, stream), connection.fileno())
        for _ in range(10 * _LONGEST_START_SECONDS):  # Counted, as the job may be suspended.
            self._listen(0.1)
            if name in self._heard or self._is_gone:
                break
        if isinstance(pid := self._heard.pop(name, None), int):
            return Fork(self, pid)
        raise pid or RuntimeError('this process could not be forked; pass context="fresh"')

    def exitcode(self, pid: int, seconds: float) -> int | None:
        """Return a worker's exit status, after waiting at most `seconds` for any message."""
        self._listen(0 if pid in self._heard else seconds)
        return self._heard.get(pid)

    def forget(self, pid: int) -> None:
        self._heard.pop(pid, None)
        self._tell(("forget", pid))

    def close(self) -> None:
        """Have the template clean up as after this process's death, and see it end."""
        self.pipe.shutdown(socket.SHUT_WR)
        if not self.is_gone():
            readable([self.pipe], GRACE)
        self.pipe.close()
        self._is_gone = True
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)

    def _serve(self, far: socket.socket, inheritance: Inheritance | None, mask: Any) -> None:
        self.pipe.close()
        if inheritance or far.recv(1, socket.MSG_PEEK):
            _Server(far, inheritance or Inheritance(), mask).serve()

    def _tell(self, message: Any, *descriptors: int) -> None:
        with suppress(ConnectionError):
            if not self.is_gone():
                socket.send_fds(self.pipe, [pickle.dumps(message)], descriptors)

    def _listen(self, seconds: float) -> None:
        while not self._is_gone and readable([self.pipe], seconds):
            message, seconds = b"", 0
            with suppress(ConnectionError):
                message = self.pipe.recv(_MESSAGE_BYTES)
            self._heard.update([pickle.loads(message)] if message else [])
            self._is_gone = not message
        if self._is_gone:
            time.sleep(min(seconds, 0.01))


class Fork:
    """A worker that a template has forked, with the part of `multiprocessing.Process` needed."""

    def __init__(self, template: Template, pid: int) -> None:
        self.pid = pid
        self._template = template
        self._code: int | None = None

    @property
    def exitcode(self) -> int | None:
        self.join(0)
        return self._code

    def join(self, timeout: float) -> None:
        end = time.monotonic() + timeout
        while self._code is None:
            self._code = self._template.exitcode(self.pid, max(end - time.monotonic(), 0))
            if self._code is None and self._template.is_gone() and not self._is_alive():
                self._code = _UNKNOWN_STATUS
            if time.monotonic() >= end:
                return

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)

    def close(self) -> None:
        """Do nothing: there is no descriptor to free."""

    def _is_alive(self) -> bool:
        with suppress(psutil.Error):
            return process_tree.is_alive(psutil.Process(self.pid))
        return False


class _Server:
    """Answers requests in the template. It keeps every signal blocked but SIGCHLD."""

    def __init__(self, pipe: socket.socket, inheritance: Inheritance, mask: Any) -> None:
        self._pipe = pipe
        self._inheritance = inheritance
        self._callers_mask = mask
        self._tree_names: dict[int, str | None] = {}

    def serve(self) -> None:
        process_tree.lead_group()
        _prctl(_SET_NAME, b"stepwell-templ")
        _prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        self._inheritance.settle_template(self._pipe.fileno())
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno())
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        with suppress(ConnectionError):
            while self._serve_one():
                pass
        watchdog.clean_up(self._tree_names, None)
        process_tree.end_own_descendants()  # It has adopted whatever lost its parent.

    def _serve_one(self) -> bool:
        """Wait for a request or a child's end, act on it, and return whether the caller lives."""
        if self._woken in readable([self._woken, self._pipe], -1):
            self._woken.recv(_MESSAGE_BYTES)
            with suppress(ChildProcessError):
                while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                    if ended[0] in self._tree_names:
                        self._answer(ended[0], os.waitstatus_to_exitcode(ended[1]))
        if not readable([self._pipe], 0):
            return True
        message, descriptors, _, _ = socket.recv_fds(self._pipe, _MESSAGE_BYTES, 1)
        match message and pickle.loads(message):
            case "start", name, stream:
                self._answer(name, self._fork(descriptors, name, stream))
            case "forget", pid:
                self._tree_names.pop(pid, None)
        return bool(message)

    def _fork(self, descriptors: list[int], name: str, stream: Sequence[int]) -> int | OSError:
        if not descriptors:  # The system drops one that there is no room for.
            return OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        with Connection(descriptors[0]) as connection:
            try:
                pid = fork_safety.fork()
            except OSError as error:
                return error
            if not pid:
                _run(self._work, connection, stream)
        self._tree_names[pid] = name
        return pid

    def _work(self, connection: Connection, stream: Sequence[int]) -> None:
        _prctl(_SET_NAME, b"stepwell-worker")
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for each in self._pipe, self._woken, self._waker:
            each.close()
        os.set_inheritable(connection.fileno(), False)
        self._inheritance.settle_worker(connection.fileno(), stream)
        signal.pthread_sigmask(signal.SIG_SETMASK, {*self._callers_mask, *job_signals.SIGNALS})
        serve.main(connection)
        self._inheritance.finish_worker()
        ctypes.CDLL(None).fflush(None)

    def _answer(self, key: Any, value: Any) -> None:
        self._pipe.send(pickle.dumps((key, value)))


def _run(function: Callable[..., None], *arguments: Any) -> NoReturn:
    """Run a function as the whole life of a fork, which never returns to the caller's code."""
    status = 1
    try:
        function(*arguments)
        status = 0
    except BaseException:
        os.write(2, traceback.format_exc().encode(errors="replace"))
    finally:
        os._exit(status)


def _prctl(option: int, value: Any) -> None:
    ctypes.CDLL(None).prctl(option, value, 0, 0, 0)
