"""The portable link: messages through a pipe, and shared memory through temporary files."""

import mmap
import os
import tempfile
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from stepwell._shard import progress
from stepwell._transport.process.link import Spin


class PipeClient:
    window = 1  # With more, both sides could block on a full pipe.

    def __init__(self, connection: Connection, folder: Path, boot: bytes) -> None:
        self.connection = connection
        self._folder = folder
        (folder / "boot").write_bytes(boot)
        (folder / "dump").touch()
        (folder / "progress").write_bytes(bytes(progress.NBYTES))
        self.progress_buffer = _map(folder / "progress")
        self._posted = self._received = 0
        self._reply = b""

    def post(self, number: int, payload: bytes) -> None:
        if number == self._posted:
            self._posted += 1
            with suppress(OSError):  # The death is reported when the reply is awaited.
                self.connection.send_bytes(payload)

    def reply(self, number: int, spin: bool) -> Any:
        with suppress(EOFError, OSError):
            if number == self._received and self.connection.poll():
                self._reply = self.connection.recv_bytes()
                self._received += 1
        return self._reply if number < self._received else None

    def park(self, number: int) -> bool:
        return number >= self._received

    def unpark(self, woken: bool) -> None:
        """The reply itself is the wake-up."""

    def stack_dump(self) -> str:
        return (self._folder / "dump").read_text(errors="replace")

    def close(self) -> None:
        self.connection.close()


class PipeServer:
    def __init__(self, folder: Path, client_pid: int, connection: Connection) -> None:
        self._connection = connection
        self._client = psutil.Process(client_pid)
        self.boot = (folder / "boot").read_bytes()
        self.progress_buffer = _map(folder / "progress")
        self.dump_descriptor = os.open(folder / "dump", os.O_WRONLY)

    def request(self) -> bytes:
        try:
            return self._connection.recv_bytes()
        except (EOFError, OSError):
            return b""

    def answer(self, payload: bytes) -> None:
        with suppress(OSError):
            self._connection.send_bytes(payload)

    def open_table(self, handle: Path) -> memoryview:
        return _map(handle)

    def wait_for_hangup(self) -> None:
        self._client.wait()

    def stop(self) -> None:
        """The pipe's end does it."""


class PipeMedium:
    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="stepwell-", ignore_cleanup_errors=True)

    def connect(self, connection: Connection, boot: bytes, spin: Spin) -> PipeClient:
        folder = Path(tempfile.mkdtemp(dir=self._folder.name))
        client = PipeClient(connection, folder, boot)
        connection.send(partial(PipeServer, folder, os.getpid()))
        return client

    def flush(self) -> None:
        """Posting has already woken the child."""

    def allocate(self, nbytes: int) -> tuple[memoryview, Path]:
        path = Path(self._folder.name, "table")
        path.write_bytes(bytes(nbytes))
        return _map(path), path

    def close(self) -> None:
        self._folder.cleanup()


def _map(path: Path) -> memoryview:
    with path.open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0))
