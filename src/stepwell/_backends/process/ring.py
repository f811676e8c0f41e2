"""The Linux link: a ring of message slots in each direction, in one anonymous file.

    | status |  header  | notices | requests | replies | stack dump | spills | spills | partial |
    `--------------------- mapped ---------------------'            `--------- sparse ---------'

A `Channel` at each end writes and reads the rings. A reader that stops spinning sleeps: the child
on an eventfd, and the client on the sockets of all its children, where it also sees deaths.
"""

import os
import select
import socket
import struct
from collections.abc import Iterator
from contextlib import ExitStack
from multiprocessing.connection import Connection
from time import perf_counter

from stepwell._backends.process import cores, libc, limits, notice_queue, spills
from stepwell._backends.process.backoff import Backoff
from stepwell._backends.process.channel import RING_BYTES, WINDOW, Channel
from stepwell._backends.process.libc import current_core, fence
from stepwell._backends.process.link import Spin
from stepwell._backends.process.store_files import OpenFiles, StoreFiles
from stepwell._backends.wakeup import Wakeup
from stepwell._native import fastest
from stepwell._protocol import status

_HEADER_BYTES = 1024
_REQUESTS = _HEADER_BYTES + notice_queue.NBYTES
_REPLIES = _REQUESTS + RING_BYTES
_DUMP = _MAPPED_BYTES = _REPLIES + RING_BYTES
_DUMP_BYTES = 1 << 16
_SPILLS = (_DUMP + _DUMP_BYTES) // 4096 * 4096 + 4096

# Words of the header. The last two count the spilled messages that need no place any more.
_SPIN, _AREA_BYTES, _DEPOSIT_OFFSET, _DEPOSIT_BYTES, _PARTIAL_BYTES = range(16, 21)
_REPLIES_READ, _REQUESTS_READ = 21, 22

_SPILLED = struct.Struct("qq")  # An offset and a length.

# A yield takes about a microsecond if nothing else wants the core.
_LOOKS = {Spin.NEVER: 0, Spin.BRIEFLY: 20, Spin.PATIENTLY: 2500}
_SHORT_PAUSE_SECONDS = 0.003
_FIRST_SLEEP_MS = 10


class _End:
    """What both ends do as the `Owner` of their channel."""

    _spills: spills.SpillArea
    _read_here: int
    _read_there: int
    channel: Channel

    def __init__(self, connection: Connection, descriptor: int, doorbell: int) -> None:
        self.connection = connection
        self._socket = connection.fileno()
        self._descriptor = descriptor
        self._doorbell = doorbell
        self._memory = memory = libc.map_shared(descriptor, _MAPPED_BYTES)
        self.status_buffer = memory[: status.NBYTES]
        self.notice_buffer = memory[_HEADER_BYTES:_REQUESTS]
        self._words = memory[:_HEADER_BYTES].cast("q")
        self._backoff = Backoff()
        self._last_spill = -1, b""

    def spill(self, number: int, message: bytes) -> bytes:
        self._spills.free_below(self._words[self._read_there])
        try:
            return _SPILLED.pack(self._spills.write(number, message), len(message))
        except OSError as error:
            return spills.failing_with(error)

    def read_spill(self, number: int, stand_in: bytes) -> bytes:
        if len(stand_in) != _SPILLED.size:
            return stand_in  # There was no room, and this raises that error.
        if self._last_spill[0] != number:
            place = _SPILLED.unpack(stand_in)
            self._last_spill = number, spills.read(self._descriptor, *place)
            spills.release(self._descriptor, *place)
            fence()
            self._words[self._read_here] = number + 1
        return self._last_spill[1]

    def was_late(self, number: int) -> None:
        self._backoff.was_late(number)
        self.channel.spins_from = self._backoff.spins_from

    def _ring(self, start: int) -> memoryview:
        return self._memory[start : start + RING_BYTES]

    def _partial_area(self) -> spills.LogArea:
        area = self._words[_AREA_BYTES]
        return spills.LogArea(self._descriptor, _SPILLS + 2 * area, area)


class RingClient(_End):
    """The `ClientEnd` of the ring."""

    window = WINDOW
    _read_here, _read_there = _REPLIES_READ, _REQUESTS_READ

    def introduce(
        self, start_up: bytes, spin: Spin, table: int, unwoken: list["RingClient"]
    ) -> None:
        """Send the worker what it needs to open its end, and then open this end's channel."""
        self._unwoken = unwoken
        self._words[_SPIN], self._words[_AREA_BYTES] = spin, spills.area_bytes(_SPILLS)
        self._spills = spills.SpillArea(self._descriptor, _SPILLS, self._words[_AREA_BYTES])
        self._poller = select.poll()
        self._poller.register(self.connection, select.POLLIN)
        self.deposit(start_up)
        self.connection.send(RingServer)
        with _as_socket(self.connection) as channel:
            socket.send_fds(channel, [b"!"], [self._descriptor, self._doorbell, table])
        self.channel = fastest(Channel)(self._ring(_REQUESTS), self._ring(_REPLIES), self)
        self.channel.looks = _LOOKS[spin]
        self.post, self.reply = self.channel.write, self.channel.read

    def deposit(self, payload: bytes) -> None:
        if not self._words[_DEPOSIT_BYTES]:
            self._words[_DEPOSIT_OFFSET] = self._spills.write("deposit", payload)
            fence()
            self._words[_DEPOSIT_BYTES] = len(payload)

    def for_plan(self) -> tuple[Channel, int, int]:
        """Return the channel, the child's doorbell, and the socket by which it wakes this end."""
        return self.channel, self._doorbell, self._socket

    def wake(self, mark: int) -> None:
        """Wake the child, whose mark is one more than the number of its core."""
        # Woken on this core, it would take it before the other children had their requests.
        if self.channel.looks and mark == current_core() + 1:
            self._unwoken.append(self)
        else:
            os.eventfd_write(self._doorbell, 1)

    def ring_doorbell(self) -> None:
        if not self.connection.closed:
            os.eventfd_write(self._doorbell, 1)

    end_wait = ring_doorbell

    def go_home(self, number: int) -> None:
        """Do nothing: the caller's cores are not ours to choose."""

    def partial_replies(self) -> Iterator[bytes]:
        nbytes, self._words[_PARTIAL_BYTES] = self._words[_PARTIAL_BYTES], 0
        return self._partial_area().take(nbytes)

    def sleep(self, number: int) -> None:
        """Sleep briefly for this child alone.

        Code runs slowly after a switch of process, and this has far less than the pool's own wait.
        """
        self.unpark(self.channel.park(number, 1) and bool(self._poller.poll(_FIRST_SLEEP_MS)))

    def park(self, number: int) -> bool:
        return self.channel.park(number, 1)

    def unpark(self, woken: bool) -> None:
        self.channel.unpark()
        if woken:
            try:  # noqa: SIM105
                os.read(self._socket, 4096)
            except ConnectionError:
                pass

    def stack_dump(self) -> str:
        dump = os.pread(self._descriptor, _DUMP_BYTES, _DUMP)
        return dump.partition(b"\0")[0].decode(errors="replace")

    def close(self) -> None:
        if not self.connection.closed:
            self.connection.close()
            os.close(self._descriptor)
            os.close(self._doorbell)
            # A traceback may keep this object for ever, and must not keep the mapping with it.
            self.channel.close()
            self.status_buffer = memoryview(bytearray(self.status_buffer))
            self.notice_buffer = self._memory = memoryview(b"")
            self._words = memoryview(bytearray(_HEADER_BYTES)).cast("q")


class RingServer(_End):
    """The `ServerEnd` of the ring."""

    _read_here, _read_there = _REQUESTS_READ, _REPLIES_READ

    def __init__(self, connection: Connection) -> None:
        with _as_socket(connection) as channel:
            _, descriptors, _, _ = socket.recv_fds(channel, 1, 3)
        for each in descriptors:
            os.set_inheritable(each, False)
        descriptor, doorbell, self._table = descriptors
        super().__init__(connection, descriptor, doorbell)
        area = self._words[_AREA_BYTES]
        self._spills = spills.SpillArea(descriptor, _SPILLS + area, area)
        self._partials = self._partial_area()
        self.open_store = OpenFiles().open
        self.dump_descriptor = descriptor
        os.lseek(descriptor, _DUMP, os.SEEK_SET)
        self._poller = select.poll()
        self._poller.register(doorbell, select.POLLIN)
        self._stopped = False
        spin = Spin(self._words[_SPIN])
        self._full_spin, self._brief_spin = _LOOKS[spin], _LOOKS[min(spin, Spin.BRIEFLY)]
        self.channel = fastest(Channel)(self._ring(_REPLIES), self._ring(_REQUESTS), self)
        self.channel.looks = self._brief_spin
        self.request, self.answer = self.channel.read, self.channel.write

    def wait_on(self, core: int) -> None:
        self.channel.home_core = core

    def take_deposit(self) -> bytes:
        if not (length := self._words[_DEPOSIT_BYTES]):
            return b""
        fence()
        payload = spills.read(self._descriptor, self._words[_DEPOSIT_OFFSET], length)
        libc.release(self._descriptor, self._words[_DEPOSIT_OFFSET], length)
        self._words[_DEPOSIT_BYTES] = 0
        return payload

    def go_home(self, number: int) -> None:
        cores.unpin(self._pin())

    def sleep(self, number: int) -> None:
        """Sleep until the request has come, or the link has stopped."""
        channel, start = self.channel, perf_counter()
        allowed = self._pin() if number >= channel.spins_from else None
        mark = max(current_core(), 0) + 1 if self._full_spin else 1  # See `RingClient.wake`.
        timeout: int | None = _FIRST_SLEEP_MS
        while channel.park(number, mark) and not self._stopped:
            if self._poller.poll(timeout):
                os.eventfd_read(self._doorbell)
            else:
                timeout = None
        channel.unpark()
        cores.unpin(allowed)
        # Spinning through a caller's long pauses would only take the cores that it thinks on.
        short = perf_counter() - start < _SHORT_PAUSE_SECONDS
        channel.looks = self._full_spin if short else self._brief_spin

    def wake(self, mark: int) -> None:
        try:  # noqa: SIM105
            os.write(self._socket, b"!")
        except ConnectionError:
            pass

    def answer_partly(self, payload: bytes) -> None:
        words = self._words
        words[_PARTIAL_BYTES] = self._partials.append(words[_PARTIAL_BYTES], payload)

    def wait_for_client(self, wakeup: Wakeup, seconds: float) -> None:
        poller = select.poll()
        poller.register(self._doorbell, select.POLLIN)
        poller.register(wakeup.reader, select.POLLIN)
        if self._doorbell in dict(poller.poll(seconds * 1000)):
            os.eventfd_read(self._doorbell)

    def open_table(self, handle: int) -> memoryview:
        with limits.reserving(handle, already_counted=True):
            return libc.map_shared(self._table, handle)

    def wait_for_hangup(self, seconds: float | None) -> bool:
        return self.connection.poll(seconds)

    def stop(self) -> None:
        self._stopped = True
        os.eventfd_write(self._doorbell, 1)

    def _pin(self) -> set[int] | None:
        core = self.channel.home_core
        allowed = cores.pin(core) if core >= 0 else None
        if allowed is None:
            self.channel.home_core = -1
        return allowed


class RingFactory:
    """The `LinkFactory` of the ring, which keeps all shared memory in anonymous files.

    Those are not limited by the size of /dev/shm, and vanish with their users.
    """

    folder = None

    def __init__(self) -> None:
        self._table = libc.memfd_create("stepwell-table")
        self._unwoken: list[RingClient] = []
        self.store_files = StoreFiles()

    def connect(self, connection: Connection, start_up: bytes, spin: Spin) -> RingClient:
        with ExitStack() as undo:
            undo.callback(os.close, descriptor := libc.memfd_create("stepwell-link"))
            undo.callback(os.close, doorbell := os.eventfd(0))
            with limits.reserving(_SPILLS):
                os.posix_fallocate(descriptor, 0, _MAPPED_BYTES)
                client = RingClient(connection, descriptor, doorbell)
            client.introduce(start_up, spin, self._table, self._unwoken)
            undo.pop_all()
        return client

    def flush(self) -> None:
        while self._unwoken:
            self._unwoken[-1].ring_doorbell()
            self._unwoken.pop()  # Only now, in case of an interrupt.

    def allocate(self, nbytes: int) -> tuple[memoryview, int]:
        with limits.reserving(nbytes):
            # Left to the first write, a shortage would be a SIGBUS.
            os.posix_fallocate(self._table, 0, nbytes)
            return libc.map_shared(self._table, nbytes), nbytes

    def close(self) -> None:
        self.store_files.close()
        table, self._table = self._table, -1
        if table >= 0:
            os.close(table)


def _as_socket(connection: Connection) -> socket.socket:
    channel = socket.socket(fileno=os.dup(connection.fileno()))
    channel.settimeout(None)  # A default timeout would make the shared file non-blocking.
    return channel
