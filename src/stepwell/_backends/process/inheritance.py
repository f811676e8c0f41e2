"""Makes what a fork has inherited its own, or makes its use fail, where sharing would be wrong."""

import atexit
import gc
import io
import itertools
import multiprocessing.util
import os
import queue
import random
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import numpy as np

from stepwell._backends import factories
from stepwell._backends.context import logs
from stepwell._backends.process import descriptors, maths_threads
from stepwell._util.module_values import values_of, watched_namespaces
from stepwell._worker.envs.sharing.reach import held_by

_TRACKERS = "multiprocessing.resource_tracker", "joblib.externals.loky.backend.resource_tracker"
_EXECUTOR_MODULES = "concurrent.futures.process", "joblib.externals.loky.process_executor"
_SUBMITTING = {"multiprocessing.pool": "_check_running", "concurrent.futures.process": "submit"}
"""By module, the method that gives work to a pool whose threads a fork lacks."""
_LEAST_DRAWN_ENTROPY = 1 << 64

_MOST_KEYS = 1000

_templates = itertools.count()


class Inheritance:
    """Notes, just before a template is forked, what it and its workers must not share."""

    def __init__(self) -> None:
        top_level = [value for each in watched_namespaces() for _, value in values_of(each)]
        held = held_by([it.value for it in factories.inherited.values()], _is_shared, 12)
        held += held_by(top_level, _is_shared)
        self._connections = [it for it in held if isinstance(it, Connection)]
        self._files = [it for it in held if descriptors.is_buffered_writer(it)]
        self._pools = [it for it in held if type(it).__module__ in _SUBMITTING]
        generators = [
            *filter(_is_unseeded, held),
            *[it for it in top_level if type(it) is random.Random],
        ]
        self._generators = list({id(it): it for it in generators}.values())
        self._keys = [
            key
            for it in top_level
            if type(it) in (dict, set, frozenset) and len(it) <= _MOST_KEYS
            for key in it.copy()
        ]
        self._number = next(_templates)
        self._threads = [it for it in threading.enumerate() if it is not threading.current_thread()]
        self._kept: list[Any] = []
        """The caller's objects, which must not be finalised in a fork."""
        descriptors.flush([*self._files, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__])

    def settle_template(self, own_descriptor: int) -> None:
        """In the template, drop the caller's exit handlers, threads and descriptors."""
        gc.freeze()  # A collection would copy every page, and finalise the caller's garbage.
        self._forget_exit_handlers()
        self._forget_threads()
        descriptors.make_private({own_descriptor, *self._shared_descriptors()})
        self._renew_streams()
        logs.forward_instead()
        # A copy of one of these would draw the same numbers, or would be no key any more.
        factories.never_copied.update(map(id, self._generators + self._keys))
        for file in self._files:
            atexit.register(_flush_unless_closed, file)
        maths_threads.limit_here()

    def settle_worker(self, own_descriptor: int, stream: Sequence[int]) -> None:
        """Give a worker its own offsets, and the stream of random numbers with this key."""
        descriptors.make_private({own_descriptor, *self._shared_descriptors()})
        multiprocessing.util._run_after_forkers()  # type: ignore[attr-defined]
        for generator in self._generators:
            _diverge(generator, stream, self._number)

    def finish_worker(self) -> None:
        """Finalise a worker's objects and flush its files, as Python does at its exit."""
        gc.collect()
        descriptors.flush([*gc.get_objects(), sys.stdout, sys.stderr])

    def _shared_descriptors(self) -> set[int]:
        """Return those of `multiprocessing`'s queues and pipes, which are made for sharing."""
        trackers = [sys.modules[it]._resource_tracker for it in _TRACKERS if it in sys.modules]
        return {it.fileno() for it in self._connections if not it.closed} | {
            it._fd for it in trackers
        }

    def _forget_exit_handlers(self) -> None:
        finalize: Any = weakref.finalize
        util: Any = multiprocessing.util
        children = multiprocessing.process._children  # type: ignore[attr-defined]
        for registry in finalize._registry, util._finalizer_registry, children:
            self._kept.append(registry.copy())
            registry.clear()
        atexit._clear()
        atexit.register(util._exit_function)
        finalize._registered_with_atexit = False

    def _forget_threads(self) -> None:
        """Have thread pools start threads anew, and refuse to queue work for a missing thread."""
        threading.current_thread()._daemonic = False  # type: ignore[attr-defined]
        for name in sys.modules.keys() & _EXECUTOR_MODULES:
            sys.modules[name]._threads_wakeups.clear()
        if module := sys.modules.get("concurrent.futures.thread"):
            module._threads_queues.clear()
            for thread in [*self._threads, threading.current_thread()]:
                is_of_pool = getattr(thread, "_target", None) is module._worker
                if executor := is_of_pool and thread._args[0]():  # type: ignore[attr-defined]
                    executor._threads, executor._work_queue = set(), queue.SimpleQueue()
                    executor._idle_semaphore = threading.Semaphore(0)
        for each in held_by(self._threads, lambda it: issubclass(type(it), queue.Queue)):
            each.put = _refuse
        for pool in self._pools:
            with suppress(AttributeError):
                setattr(pool, _SUBMITTING[type(pool).__module__], _refuse)
        if events := sys.modules.get("asyncio.events"):
            events._event_loop_policy = None  # type: ignore[attr-defined]
            events._set_running_loop(None)

    def _renew_streams(self) -> None:
        """Replace the standard streams, whose locks a missing thread may hold."""
        self._kept += sys.stdin, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__
        with suppress(OSError):
            descriptors.replace(0, os.open(os.devnull, os.O_RDONLY))
            sys.stdin = open(0, closefd=False)  # noqa: SIM115
        for number, name in (1, "stdout"), (2, "stderr"):
            with suppress(OSError, ValueError, AttributeError):
                old = getattr(sys, f"__{name}__")
                raw = open(number, "wb", 0 if old.write_through else -1, closefd=False)  # noqa: SIM115
                new = io.TextIOWrapper(
                    raw, old.encoding, old.errors, None, old.line_buffering, old.write_through
                )
                vars(sys).update({name: new, f"__{name}__": new})


def _is_shared(value: Any) -> bool:
    is_of_process = issubclass(type(value), Connection) or type(value).__module__ in _SUBMITTING
    return is_of_process or descriptors.is_buffered_writer(value) or _is_unseeded(value)


def _is_unseeded(value: Any) -> bool:
    """Return whether this is one of NumPy's generators, with a seed as long as the system gives."""
    if type(value) not in (np.random.Generator, np.random.RandomState):
        return False
    entropy = getattr(value._bit_generator.seed_seq, "entropy", None)
    is_global = value is np.random.mtrand._rand
    return isinstance(entropy, int) and entropy >= _LEAST_DRAWN_ENTROPY and not is_global


def _flush_unless_closed(file: Any) -> None:
    if not file.closed:
        file.flush()


def _refuse(*arguments: Any, **keywords: Any) -> NoReturn:
    raise RuntimeError(
        "this work would go to a thread of the caller's, which a worker does not have; create "
        "the object that takes it, such as a SummaryWriter, in the factory"
    )


def _diverge(generator: Any, stream: Sequence[int], template: int) -> None:
    """Move a generator to a stream of its own, which follows from its state and so repeats."""
    if isinstance(generator, random.Random):
        generator.seed(str([generator.getrandbits(128), *stream]))
    else:
        bits = generator._bit_generator
        bits.state = type(bits)([*bits.random_raw(4), *stream, template]).state
