"""The Linux link: a ring of message slots in each direction, in one anonymous file.

    | progress | counters | requests | replies |   ...   | boot | stack dump | spills |
    `--------------- mapped -------------------'         `--- sparse, far apart ----'

A counter announces each message. Its reader watches it for a short time, yielding the core
between looks. Then the reader says that it is parked, and sleeps until the writer wakes it: the
child on an eventfd, and the client on the sockets of all its children, where it also sees deaths.

A writer that spins saves the fence between announcing and looking for a parked reader, so it can,
very rarely, miss one. The reader's first sleep therefore ends by itself.
"""

import errno
import os
import select
import socket
from contextlib import ExitStack
from multiprocessing.connection import Connection
from os import sched_yield
from time import perf_counter, perf_counter_ns
from typing import Any

import psutil

from stepwell._shard import progress
from stepwell._transport.process import libc
from stepwell._transport.process.backoff import LATE_NS, Backoff
from stepwell._transport.process.libc import WEAKLY_ORDERED, fence
from stepwell._transport.process.link import Spin

WINDOW = 16
_SLOT_BYTES = 16 * 1024 + 64  # The odd line keeps the slots off each other's cache sets.
_RING_BYTES = WINDOW * _SLOT_BYTES
_HEADER_BYTES = 1024
_MAPPED_BYTES = _HEADER_BYTES + 2 * _RING_BYTES

# Words of the header. Those that different sides write lie on different cache lines.
_SPIN, _BOOT_BYTES, _CLIENT_PARKED = 16, 17, 24
_CHILD_PARKED = 32  # One more than the number of its core, or zero while it is awake.
_REQUEST_TIME, _REQUESTED, _REQUEST_LENGTHS = 46, 47, 48
_REPLY_TIME, _ANSWERED, _REPLY_LENGTHS = 78, 79, 80

_REGION = 1 << 36
_BOOT, _DUMP, _REQUEST_SPILLS, _REPLY_SPILLS = (n * _REGION for n in (1, 2, 3, 3 + WINDOW))
_LARGEST_KEPT_SPILL = 1 << 20

# A yield takes about a microsecond if nothing else wants the core.
_LOOKS = {Spin.NEVER: range(0), Spin.BRIEFLY: range(20), Spin.PATIENTLY: range(2500)}
_SHORT_PAUSE_SECONDS = 0.003
_FIRST_SLEEP_MS = 10


class _End:
    def __init__(self, connection: Connection, descriptor: int, doorbell: int) -> None:
        self.connection = connection
        self._socket = connection.fileno()
        self._descriptor = descriptor
        self._doorbell = doorbell
        memory = libc.map_shared(descriptor, _MAPPED_BYTES)
        self.progress_buffer = memory[: progress.NBYTES]
        self._words = memory[:_HEADER_BYTES].cast("q")
        self._backoff = Backoff()
        starts = range(_HEADER_BYTES, _MAPPED_BYTES, _SLOT_BYTES)
        slots = [memory[start : start + _SLOT_BYTES] for start in starts]
        self._requests, self._replies = slots[:WINDOW], slots[WINDOW:]
        self._last_spill = -1, b""

    def _read_spill(self, number: int, length: int, spills: int) -> bytes:
        offset = spills + number % WINDOW * _REGION
        if self._last_spill[0] != number:
            self._last_spill = number, _read_at(self._descriptor, length, offset)
            if length > _LARGEST_KEPT_SPILL:
                libc.release(self._descriptor, offset, _REGION)
        return self._last_spill[1]


class RingClient(_End):
    window = WINDOW

    def introduce(self, boot: bytes, spin: Spin, table: int, unwoken: list["RingClient"]) -> None:
        self._unwoken = unwoken
        self._words[_SPIN], self._words[_BOOT_BYTES] = spin, len(boot)
        self._spin = _LOOKS[spin]
        self._poller = select.poll()
        self._poller.register(self.connection, select.POLLIN)
        _write_at(self._descriptor, boot, _BOOT)
        self.connection.send(RingServer)
        with _as_socket(self.connection) as channel:
            socket.send_fds(channel, [b"!"], [self._descriptor, self._doorbell, table])

    def post(self, number: int, payload: bytes) -> None:
        words = self._words
        if words[_REQUESTED] == number:
            slot = number % WINDOW
            words[_REQUEST_LENGTHS + slot] = length = len(payload)
            if length <= _SLOT_BYTES:
                self._requests[slot][:length] = payload
            else:
                _write_at(self._descriptor, payload, _REQUEST_SPILLS + slot * _REGION)
            words[_REQUEST_TIME] = perf_counter_ns()
            if WEAKLY_ORDERED:
                fence()
            words[_REQUESTED] = number + 1
            if not self._spin:
                fence()
        if parked_on := words[_CHILD_PARKED]:
            # Woken on this core, it would take it before the other children had their requests.
            if self._spin and parked_on == libc.current_core() + 1:
                self._unwoken.append(self)
            else:
                self.wake()

    def wake(self) -> None:
        if self._words[_CHILD_PARKED]:
            os.eventfd_write(self._doorbell, 1)

    def reply(self, number: int, spin: bool) -> Any:
        words = self._words
        if words[_ANSWERED] <= number:
            for _ in self._spin if spin and number >= self._backoff.spins_from else ():
                sched_yield()
                if words[_ANSWERED] > number:
                    if perf_counter_ns() - words[_REPLY_TIME] > LATE_NS:
                        self._backoff.was_late(number)
                    break
            else:
                if not (spin and self._doze(number)):
                    return None
        if WEAKLY_ORDERED:
            fence()
        slot = number % WINDOW
        length = words[_REPLY_LENGTHS + slot]
        if length <= _SLOT_BYTES:
            return length and self._replies[slot][:length].tobytes()
        return self._read_spill(number, length, _REPLY_SPILLS)

    def _doze(self, number: int) -> bool:
        """A short sleep for this child alone. Code runs slowly after a switch of process, and this
        way has far less of it than the pool's general wait."""
        woken = self.park(number) and bool(self._poller.poll(_FIRST_SLEEP_MS))
        self.unpark(woken)
        return bool(self._words[_ANSWERED] > number)

    def park(self, number: int) -> bool:
        self._words[_CLIENT_PARKED] = True
        fence()
        return bool(self._words[_ANSWERED] <= number)

    def unpark(self, woken: bool) -> None:
        self._words[_CLIENT_PARKED] = False
        if woken:
            try:  # noqa: SIM105
                os.read(self._socket, 4096)
            except ConnectionError:
                pass

    def stack_dump(self) -> str:
        return os.pread(self._descriptor, 65536, _DUMP).partition(b"\0")[0].decode(errors="replace")

    def close(self) -> None:
        if not self.connection.closed:
            self.connection.close()
            os.close(self._descriptor)
            os.close(self._doorbell)
            # A traceback may keep this object for ever, and must not keep the mapping with it.
            self.progress_buffer = memoryview(bytearray(self.progress_buffer))
            self._words = memoryview(bytearray(_HEADER_BYTES)).cast("q")
            self._words[_REQUESTED] = -1
            self._requests = self._replies = []


class RingServer(_End):
    def __init__(self, connection: Connection) -> None:
        with _as_socket(connection) as channel:
            _, descriptors, _, _ = socket.recv_fds(channel, 1, 3)
        for each in descriptors:
            os.set_inheritable(each, False)
        descriptor, doorbell, self._table = descriptors
        super().__init__(connection, descriptor, doorbell)
        self.boot = _read_at(descriptor, self._words[_BOOT_BYTES], _BOOT)
        libc.release(descriptor, _BOOT, _REGION)
        self.dump_descriptor = descriptor
        os.lseek(descriptor, _DUMP, os.SEEK_SET)
        self._poller = select.poll()
        self._poller.register(doorbell, select.POLLIN)
        self._served = 0
        self._stopped = False
        spin = Spin(self._words[_SPIN])
        self._full_spin, self._brief_spin = _LOOKS[spin], _LOOKS[min(spin, Spin.BRIEFLY)]
        self._spin = self._brief_spin
        libc.die_soon_after_input(connection.fileno())

    def request(self) -> Any:
        words, number = self._words, self._served
        if words[_REQUESTED] <= number:
            for _ in self._spin if number >= self._backoff.spins_from else ():
                sched_yield()
                if words[_REQUESTED] > number:
                    if perf_counter_ns() - words[_REQUEST_TIME] > LATE_NS:
                        self._backoff.was_late(number)
                    break
            else:
                self._sleep()
        if self._stopped:
            return b""
        if WEAKLY_ORDERED:
            fence()
        slot = number % WINDOW
        length = words[_REQUEST_LENGTHS + slot]
        if length <= _SLOT_BYTES:
            return self._requests[slot][:length].tobytes()
        return self._read_spill(number, length, _REQUEST_SPILLS)

    def _sleep(self) -> None:
        start = perf_counter()
        self._words[_CHILD_PARKED] = max(libc.current_core(), 0) + 1
        fence()
        timeout: int | None = _FIRST_SLEEP_MS
        while self._words[_REQUESTED] <= self._served and not self._stopped:
            if self._poller.poll(timeout):
                os.eventfd_read(self._doorbell)
            else:
                timeout = None
        self._words[_CHILD_PARKED] = False
        # Spinning through a caller's long pauses would only take the cores that it thinks on.
        short = perf_counter() - start < _SHORT_PAUSE_SECONDS
        self._spin = self._full_spin if short else self._brief_spin

    def answer(self, payload: bytes) -> None:
        words, number = self._words, self._served
        slot = number % WINDOW
        words[_REPLY_LENGTHS + slot] = length = len(payload)
        if length > _SLOT_BYTES:
            _write_at(self._descriptor, payload, _REPLY_SPILLS + slot * _REGION)
        elif length:
            self._replies[slot][:length] = payload
        words[_REPLY_TIME] = perf_counter_ns()
        if WEAKLY_ORDERED:
            fence()
        words[_ANSWERED] = self._served = number + 1
        if not self._spin:
            fence()
        if words[_CLIENT_PARKED]:
            words[_CLIENT_PARKED] = False
            try:  # noqa: SIM105
                os.write(self._socket, b"!")
            except ConnectionError:
                pass

    def open_table(self, handle: int) -> memoryview:
        return libc.map_shared(self._table, handle)

    def wait_for_hangup(self) -> None:
        # Not a blocking read: with a reader waiting, the kernel would send no signal.
        self.connection.poll(None)

    def stop(self) -> None:
        self._stopped = True
        os.eventfd_write(self._doorbell, 1)


class RingMedium:
    """Anonymous files are not limited by the size of /dev/shm, and vanish with their users."""

    def __init__(self) -> None:
        self._table = os.memfd_create("stepwell-table")
        self._unwoken: list[RingClient] = []

    def connect(self, connection: Connection, boot: bytes, spin: Spin) -> RingClient:
        with ExitStack() as undo:
            undo.callback(os.close, descriptor := os.memfd_create("stepwell-link"))
            undo.callback(os.close, doorbell := os.eventfd(0))
            _reserve(descriptor, _MAPPED_BYTES)
            client = RingClient(connection, descriptor, doorbell)
            client.introduce(boot, spin, self._table, self._unwoken)
            undo.pop_all()
        return client

    def flush(self) -> None:
        while self._unwoken:
            self._unwoken[-1].wake()
            self._unwoken.pop()  # Only now, in case of an interrupt.

    def allocate(self, nbytes: int) -> tuple[memoryview, int]:
        _reserve(self._table, nbytes)
        return libc.map_shared(self._table, nbytes), nbytes

    def close(self) -> None:
        table, self._table = self._table, -1
        if table >= 0:
            os.close(table)


def _reserve(descriptor: int, nbytes: int) -> None:
    """Commits the memory now. Left to the first write, a shortage would be a SIGBUS."""
    available = psutil.virtual_memory().available
    try:
        if nbytes > available:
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
