"""What joins a process to a child that serves it. `ring` does so on Linux, `pipe` elsewhere."""

import select
import sys
from collections.abc import Sequence
from enum import IntEnum
from multiprocessing.connection import Connection, wait
from typing import Any, Protocol


class Spin(IntEnum):
    """For how long a process looks for a message, yielding between looks, before it sleeps."""

    NEVER = 0
    """Beside resets that run ahead. Yielding to one costs a time slice; a sleeper preempts it."""
    BRIEFLY = 1
    """For more workers than cores."""
    PATIENTLY = 2


class ClientEnd(Protocol):
    window: int
    connection: Connection
    """Becomes readable when the child dies, or answers a client that is parked."""
    progress_buffer: memoryview

    def post(self, number: int, payload: bytes) -> None: ...

    def reply(self, number: int, spin: bool) -> Any: ...

    def park(self, number: int) -> bool:
        """Asks to be woken by the next reply. False if reply `number` is here already."""

    def unpark(self, woken: bool) -> None: ...

    def stack_dump(self) -> str: ...

    def close(self) -> None: ...


class ServerEnd(Protocol):
    boot: bytes
    progress_buffer: memoryview
    dump_descriptor: int

    def request(self) -> Any:
        """Blocks until there is one. Empty once `stop` has been called."""

    def answer(self, payload: bytes) -> None: ...

    def open_table(self, handle: Any) -> memoryview: ...

    def wait_for_hangup(self) -> None:
        """Returns when the client is gone."""

    def stop(self) -> None:
        """May be called from another thread."""


class Medium(Protocol):
    """The shared memory of one pool, and the links to its children."""

    def connect(self, connection: Connection, boot: bytes, spin: Spin) -> ClientEnd:
        """The child's first message on `connection` is a function that opens its end."""

    def flush(self) -> None:
        """Must follow posts to children that spin, since those may not have been woken yet."""

    def allocate(self, nbytes: int) -> tuple[memoryview, Any]: ...

    def close(self) -> None: ...


def sleep_until_reply(awaited: Sequence[tuple[ClientEnd, int]], seconds: float) -> None:
    woken: list[Any] = []
    try:
        if all([end.park(number) for end, number in awaited]):
            woken = _readable([end.connection for end, _ in awaited], seconds)
    finally:
        for end, _ in awaited:
            end.unpark(end.connection in woken)


def _readable(connections: list[Connection], seconds: float) -> list[Any]:
    if sys.platform != "linux":
        return wait(connections, seconds)
    poller = select.poll()  # `wait` takes ten times as long to set up.
    by_descriptor = {connection.fileno(): connection for connection in connections}
    for descriptor in by_descriptor:
        poller.register(descriptor, select.POLLIN)
    return [by_descriptor[descriptor] for descriptor, _ in poller.poll(seconds * 1000)]
