"""The Linux link: a ring of message slots in each direction, in one anonymous file.

    | semaphores | progress | flags | requests | replies |   ...   | boot | stack dump | spills |
    `------------------ mapped ---------------------------'         `--- sparse, far apart ---'

A semaphore announces each message, which also orders memory. Both sides try theirs for a short
time, yielding the core between tries. Then the child sleeps on its semaphore, and the client on
the sockets of all its children, where it also sees deaths.
"""

import errno
import os
import socket
from contextlib import suppress
from multiprocessing.connection import Connection
from os import sched_yield
from time import perf_counter
from typing import Any

import psutil

from stepwell._shard import progress
from stepwell._transport.process import libc

WINDOW = 16
_SLOT_BYTES = 16 * 1024 + 64  # The odd line keeps the slots off each other's cache sets.
_RING_BYTES = WINDOW * (8 + _SLOT_BYTES)
_HEADER_BYTES = 512
_MAPPED_BYTES = _HEADER_BYTES + 2 * _RING_BYTES
_PARKED, _SPINS, _BOOT_BYTES = range(3)

_REGION = 1 << 36
_BOOT, _DUMP, _SPILLS = _REGION, 2 * _REGION, 3 * _REGION
_LARGEST_KEPT_SPILL = 1 << 20

CLIENT_SPIN = float(os.environ.get("CS", 0.001))
SERVER_SPIN = float(os.environ.get("SS", 0.001))
BRIEF_SPIN = float(os.environ.get("BS", 0.00002))


class _Ring:
    def __init__(self, memory: memoryview, descriptor: int, direction: int) -> None:
        start = _HEADER_BYTES + direction * _RING_BYTES
        self._lengths = memory[start : start + 8 * WINDOW].cast("q")
        first = start + 8 * WINDOW
        self._slots = [memory[first + n * _SLOT_BYTES :][:_SLOT_BYTES] for n in range(WINDOW)]
        self._descriptor = descriptor
        self._spills = _SPILLS + direction * WINDOW * _REGION
        self._last_spill = -1, b""

    def write(self, number: int, payload: bytes) -> None:
        slot = number % WINDOW
        self._lengths[slot] = length = len(payload)
        if length <= _SLOT_BYTES:
            self._slots[slot][:length] = payload
        else:
            _write_at(self._descriptor, payload, self._spills + slot * _REGION)

    def read(self, number: int) -> Any:
        slot = number % WINDOW
        length = self._lengths[slot]
        if length <= _SLOT_BYTES:
            return self._slots[slot][:length]
        offset = self._spills + slot * _REGION
        if self._last_spill[0] != number:
            self._last_spill = number, _read_at(self._descriptor, length, offset)
            if length > _LARGEST_KEPT_SPILL:
                libc.release(self._descriptor, offset, _REGION)
        return self._last_spill[1]


class _End:
    def __init__(self, connection: Connection, descriptor: int) -> None:
        self.connection = connection
        self._descriptor = descriptor
        memory = libc.map_shared(descriptor, _MAPPED_BYTES)
        size = libc.SEMAPHORE_BYTES
        self._requested = libc.Semaphore(memory[:size])
        self._answered = libc.Semaphore(memory[size : 2 * size])
        self.progress_buffer = memory[2 * size :][: progress.NBYTES]
        self._flags = memory[3 * size : _HEADER_BYTES].cast("q")
        self._requests = _Ring(memory, descriptor, 0)
        self._replies = _Ring(memory, descriptor, 1)


class RingClient(_End):
    window = WINDOW

    def __init__(self, connection: Connection, descriptor: int, boot: bytes, spins: bool) -> None:
        super().__init__(connection, descriptor)
        self._requested.initialise()
        self._answered.initialise()
        self._flags[_SPINS], self._flags[_BOOT_BYTES] = spins, len(boot)
        _write_at(descriptor, boot, _BOOT)
        self._announce = self._requested.post
        self._tally = self._answered.tally()
        self._posted = 0
        self._spin = CLIENT_SPIN if spins else BRIEF_SPIN

    def post(self, number: int, payload: bytes) -> None:
        if number == self._posted:
            self._requests.write(number, payload)
            # Python runs signal handlers after calls, not between these two statements.
            self._posted = number + 1
            self._announce()

    def reply(self, number: int, spin: bool) -> Any:
        tally = self._tally
        if next(tally) <= number:
            if not spin:
                return None
            deadline = perf_counter() + self._spin
            sched_yield()
            while next(tally) <= number:
                if perf_counter() > deadline:
                    return None
                sched_yield()
        return self._replies.read(number)

    def park(self, number: int) -> bool:
        # Were this store overtaken by the load after it, a wake-up would be late by one tick.
        self._flags[_PARKED] = True
        return next(self._tally) <= number

    def unpark(self, woken: bool) -> None:
        self._flags[_PARKED] = False
        if woken:
            with suppress(ConnectionError):
                os.read(self.connection.fileno(), 4096)

    def stack_dump(self) -> str:
        return os.pread(self._descriptor, 65536, _DUMP).partition(b"\0")[0].decode(errors="replace")

    def close(self) -> None:
        if not self.connection.closed:
            self.connection.close()
            os.close(self._descriptor)


class RingServer(_End):
    def __init__(self, connection: Connection) -> None:
        with _as_socket(connection) as channel:
            _, (descriptor, self._table), _, _ = socket.recv_fds(channel, 1, 2)
        for inherited in (descriptor, self._table):
            os.set_inheritable(inherited, False)
        super().__init__(connection, descriptor)
        self.boot = _read_at(descriptor, self._flags[_BOOT_BYTES], _BOOT)
        libc.release(descriptor, _BOOT, _REGION)
        self.dump_descriptor = descriptor
        os.lseek(descriptor, _DUMP, os.SEEK_SET)
        self._try_take = self._requested.try_take
        self._announce = self._answered.post
        self._served = 0
        self._stopped = False
        self._spin = self._longest_spin = SERVER_SPIN if self._flags[_SPINS] else BRIEF_SPIN
        libc.die_soon_after_input(connection.fileno())

    def request(self) -> Any:
        try_take = self._try_take
        if try_take():
            start = perf_counter()
            deadline = start + self._spin
            sched_yield()
            while try_take():
                if perf_counter() > deadline:
                    self._sleep(start)
                    break
                sched_yield()
        return b"" if self._stopped else self._requests.read(self._served)

    def _sleep(self, waiting_since: float) -> None:
        while self._requested.take():
            pass  # A signal came.
        # Spinning through a caller's long pauses would only take the core that it thinks on.
        brief = perf_counter() - waiting_since < self._longest_spin
        self._spin = self._longest_spin if brief else BRIEF_SPIN

    def answer(self, payload: bytes) -> None:
        self._replies.write(self._served, payload)
        self._served += 1
        self._announce()
        if self._flags[_PARKED]:
            self._flags[_PARKED] = False
            with suppress(ConnectionError):
                os.write(self.connection.fileno(), b"!")

    def open_table(self, handle: int) -> memoryview:
        return libc.map_shared(self._table, handle)

    def wait_for_hangup(self) -> None:
        # Not a blocking read: with a reader waiting, the kernel would send no signal.
        self.connection.poll(None)

    def stop(self) -> None:
        self._stopped = True
        self._requested.post()


class RingMedium:
    """Anonymous files are not limited by the size of /dev/shm, and vanish with their users."""

    def __init__(self) -> None:
        self._table = os.memfd_create("stepwell-table")

    def connect(self, connection: Connection, boot: bytes, spins: bool) -> RingClient:
        descriptor = os.memfd_create("stepwell-link")
        try:
            _reserve(descriptor, _MAPPED_BYTES)
            client = RingClient(connection, descriptor, boot, spins)
            connection.send(RingServer)
            with _as_socket(connection) as channel:
                socket.send_fds(channel, [b"!"], [descriptor, self._table])
        except BaseException:
            os.close(descriptor)
            raise
        return client

    def allocate(self, nbytes: int) -> tuple[memoryview, int]:
        _reserve(self._table, nbytes)
        return libc.map_shared(self._table, nbytes), nbytes

    def close(self) -> None:
        table, self._table = self._table, -1
        if table >= 0:
            os.close(table)


def _reserve(descriptor: int, nbytes: int) -> None:
    """Commits the memory now. Left to the first write, a shortage would be a SIGBUS."""
    try:
        if nbytes > psutil.virtual_memory().available:
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
        os.posix_fallocate(descriptor, 0, nbytes)
    except OSError as error:
        raise MemoryError(
            f"could not reserve {nbytes / 1e6:,.1f} MB of shared memory ({error.strerror}); "
            "use fewer environments or smaller observations"
        ) from None


def _as_socket(connection: Connection) -> socket.socket:
    channel = socket.socket(fileno=os.dup(connection.fileno()))
    channel.settimeout(None)  # A default timeout would make the shared file non-blocking.
    return channel


def _write_at(descriptor: int, payload: bytes, offset: int) -> None:
    view, done = memoryview(payload), 0
    while done < len(view):
        done += os.pwrite(descriptor, view[done:], offset + done)


def _read_at(descriptor: int, length: int, offset: int) -> bytes:
    data = os.pread(descriptor, length, offset)
    while len(data) < length:  # One call moves 2 GB at most.
        data += os.pread(descriptor, length - len(data), offset + len(data))
    return data
