"""The portable link: messages through a pipe, and all else through a private temporary folder."""

import mmap
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeAlias

import psutil

from stepwell._backends.process import limits, notice_queue
from stepwell._backends.process.link import Spin, readable
from stepwell._backends.wakeup import Wakeup
from stepwell._protocol import status

_Handle: TypeAlias = tuple[Path, int]
"""The name and size of shared memory."""

_STATUS_BYTES = status.NBYTES + notice_queue.NBYTES

_own_folder: Path | None = None
"""In a worker, its link's folder. Those of its own workers go inside, and are removed with it."""


class PipeClient:
    """The `ClientEnd` of the portable link."""

    window = 1  # With more, both sides could block on a full pipe.

    def __init__(self, connection: Connection, folder: Path) -> None:
        self.connection = connection
        self._folder = folder
        self._owner = os.getpid()
        (folder / "dump").touch()
        memory = _create((folder / "status", _STATUS_BYTES))
        self.status_buffer, self.notice_buffer = _divide(memory)
        self._posted = self._received = 0
        self._reply = b""

    def deposit(self, message: bytes) -> None:
        if not (self._folder / "deposit").exists():
            (self._folder / "unfinished").write_bytes(message)
            (self._folder / "unfinished").replace(self._folder / "deposit")

    def post(self, number: int, message: bytes) -> None:
        if number == self._posted:
            self._posted += 1
            with suppress(OSError):  # The death is reported when the reply is awaited.
                self.connection.send_bytes(message)

    def reply(self, number: int, spin: bool) -> Any:
        with suppress(EOFError, OSError):
            if number == self._received and self.connection.poll():
                self._reply = self.connection.recv_bytes()
                self._received += 1
        return self._reply if number < self._received else None

    def partial_replies(self) -> Iterator[bytes]:
        with (self._folder / "partial").open("a+b") as file:
            file.seek(0)
            while length := int.from_bytes(file.read(8)):
                if len(message := file.read(length)) == length:  # Or it died while it wrote.
                    yield message
            file.truncate(0)

    def end_wait(self) -> None:
        with suppress(OSError):
            self.connection.send_bytes(b"")

    def park(self, number: int) -> bool:
        return number >= self._received

    def unpark(self, woken: bool) -> None:
        """Do nothing: the reply itself is what wakes the client."""

    def stack_dump(self) -> str:
        return (self._folder / "dump").read_text(errors="replace")

    def close(self) -> None:
        self.connection.close()
        # A traceback may keep this object for ever, and must not keep the mapping with it.
        self.status_buffer = memoryview(bytearray(self.status_buffer))
        self.notice_buffer = memoryview(b"")
        if os.getpid() == self._owner:
            shutil.rmtree(self._folder, ignore_errors=True)


class PipeServer:
    """The `ServerEnd` of the portable link."""

    channel = None

    def __init__(self, folder: Path, client_pid: int, connection: Connection) -> None:
        global _own_folder
        _own_folder = self._folder = folder
        self.connection = connection
        self._client = psutil.Process(client_pid)
        memory = _open((folder / "status", _STATUS_BYTES))
        self.status_buffer, self.notice_buffer = _divide(memory)
        self.dump_descriptor = os.open(folder / "dump", os.O_WRONLY)

    def take_deposit(self) -> bytes:
        try:
            message = (self._folder / "deposit").read_bytes()
        except (FileNotFoundError, PermissionError):  # Windows refuses while it is being renamed.
            return b""
        (self._folder / "deposit").unlink()
        return message

    def wait_on(self, core: int) -> None:
        """Do nothing: a reader that never spins gains nothing from a core of its own."""

    def request(self, number: int, waits: bool) -> bytes | None:
        try:
            while not (message := self.connection.recv_bytes()):
                pass  # From `end_wait`.
            return message
        except (EOFError, OSError):
            return None

    def answer(self, number: int, message: bytes) -> None:
        with suppress(OSError):
            self.connection.send_bytes(message)

    def answer_partly(self, message: bytes) -> None:
        with (self._folder / "partial").open("ab") as file:
            file.write(len(message).to_bytes(8) + message)

    def wait_for_client(self, wakeup: Wakeup, seconds: float) -> None:
        if self.connection in readable([self.connection, wakeup.reader], seconds):
            with suppress(EOFError, OSError):
                self.connection.recv_bytes()  # No request comes before this one is answered.

    def open_table(self, handle: _Handle) -> memoryview:
        return _open(handle)

    def open_store(self, handle: Any) -> None:
        """Return `None`: a file on a disk is no place for a rollout's frames."""

    def wait_for_hangup(self, seconds: float | None) -> bool:
        try:
            self._client.wait(seconds)
        except psutil.TimeoutExpired:
            return False
        return True

    def stop(self) -> None:
        """Do nothing: `request` returns by itself when the client's end of the pipe closes."""


class PipeFactory:
    """The `LinkFactory` of the portable link, which owns the temporary folder."""

    store_files = None

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="stepwell-", dir=_own_folder))

    def connect(self, connection: Connection, start_up: bytes, spin: Spin) -> PipeClient:
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        client = PipeClient(connection, folder)
        client.deposit(start_up)
        connection.send(partial(PipeServer, folder, os.getpid()))
        return client

    def flush(self) -> None:
        """Do nothing: posting has already woken the worker."""

    def allocate(self, nbytes: int) -> tuple[memoryview, _Handle]:
        handle = self.folder / "table", nbytes
        return _create(handle), handle

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def _divide(memory: memoryview) -> tuple[memoryview, memoryview]:
    """Split a link's shared memory into its status buffer and its notice buffer."""
    return memory[: status.NBYTES], memory[status.NBYTES :]


def _create(handle: _Handle) -> memoryview:
    """Create zeroed shared memory, and map it."""
    path, nbytes = handle
    with limits.reserving(nbytes):
        if sys.platform != "win32":
            path.write_bytes(bytes(nbytes))  # Left sparse, a full disk would be a SIGBUS.
        return _open(handle)


def _open(handle: _Handle) -> memoryview:
    """Map shared memory: a file, or on Windows a named mapping."""
    path, nbytes = handle
    if sys.platform == "win32":
        # A file could not be removed while the user holds a view of it.
        return memoryview(mmap.mmap(-1, nbytes, tagname="-".join(path.parts[-3:])))
    with path.open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), nbytes))
