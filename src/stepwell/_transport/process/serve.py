"""The life of a child process: set up, answer requests, and leave when the client does."""

import faulthandler
import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Protocol

from stepwell._shard.messages import Failure, Parcel, Reply, Request, read_raw_step
from stepwell._shard.progress import ACTIVITY, CLOSING, IDLE, REQUEST, Progress
from stepwell._shard.shard import Interrupted
from stepwell._transport import pickling
from stepwell._transport.process import family, maths_threads
from stepwell._transport.process.link import ServerEnd

DUMP_SIGNAL = getattr(signal, "SIGUSR2", None)

_ORPHAN_GRACE = 2.0
_PICKLE = pickle.PROTO[0]

Handler = Callable[[Request], Reply]


class Service(Protocol):
    """What a child does. Its last request is `("close",)`."""

    def open(self, link: ServerEnd, progress: Progress) -> Handler: ...


@dataclass(frozen=True)
class Boot:
    family_name: str
    service: Parcel | None
    """`None` where a fork inherits it."""


def main(connection: Connection, inherited: Service | None = None) -> None:
    signal.signal(signal.SIGINT, lambda number, frame: None)
    try:
        link: ServerEnd = connection.recv()(connection)
    except (EOFError, ConnectionError):
        return
    progress = Progress(link.progress_buffer)
    boot: Boot = pickle.loads(link.boot)
    _settle_in(boot, link, progress)
    service: Any = boot.service.open() if boot.service else inherited
    try:
        _serve(link, service.open(link, progress), progress)
    finally:
        family.kill_descendants(os.getpid())
    if progress.words[CLOSING] == _ORPHANED:
        _leave(boot)


_ORPHANED = 2


def _settle_in(boot: Boot, link: ServerEnd, progress: Progress) -> None:
    family.found(boot.family_name)
    maths_threads.limit_here()
    multiprocessing.current_process().daemon = False  # Or environments could start no processes.
    faulthandler.enable(link.dump_descriptor, all_threads=False)
    if DUMP_SIGNAL:
        faulthandler.register(DUMP_SIGNAL, link.dump_descriptor, all_threads=False)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A fork has its caller's handlers.
    signal.set_wakeup_fd(-1)
    words = progress.words

    def interrupt(number: int, frame: Any) -> None:
        if words[CLOSING] and words[ACTIVITY] != IDLE:
            raise Interrupted

    def outlive_client() -> None:
        link.wait_for_hangup()
        words[CLOSING] = _ORPHANED
        busy = words[ACTIVITY] != IDLE
        link.stop()
        if busy:
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(_ORPHAN_GRACE)
        _leave(boot)

    signal.signal(signal.SIGINT, interrupt)
    threading.Thread(target=outlive_client, name="stepwell-lifeline", daemon=True).start()


def _leave(boot: Boot) -> None:
    """Does what the client would have done."""
    family.kill_descendants(os.getpid())
    family.kill_orphans(boot.family_name)
    family.kill_group(os.getpid())
    os._exit(1)


def _serve(link: ServerEnd, handle: Handler, progress: Progress) -> None:
    words, loads, dumps = progress.words, pickle.loads, pickle.dumps
    next_request, answer = link.request, link.answer
    number = 0
    while payload := next_request():
        words[REQUEST] = number
        request: Request = ("",)
        try:
            try:
                request = loads(payload) if payload[0] == _PICKLE else read_raw_step(payload)
                reply = handle(request)
            finally:
                words[ACTIVITY] = IDLE
        except Interrupted:
            reply = None
        except Exception as error:
            reply = None, [Failure(None, None, error)]
        if reply is None:
            answer(b"")
        else:
            try:
                encoded = _encode_carefully(reply) if reply[1] else dumps(reply, 5)
            except Exception:
                encoded = _encode_carefully(reply)
            answer(encoded)
        if request[0] == "close":
            return
        number += 1
    handle(("close",))


def _encode_carefully(reply: tuple[Any, list[Any]]) -> bytes:
    try:
        return pickling.for_caller(reply)
    except Exception as cause:
        error = pickle.PicklingError(f"a result could not be sent to the caller: {cause}")
        return pickling.for_caller((None, [*reply[1], Failure(None, None, error)]))
