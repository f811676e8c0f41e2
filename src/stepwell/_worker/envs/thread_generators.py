"""Gives environments their own streams of the global generators, side by side on threads or tasks.

Another may run at any moment there. So each use of a generator takes a lock, and first puts the
stream of the environment that is calling into the generators.
"""

import os
import random
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any

import numpy as np

from stepwell._util.module_values import watched_namespaces
from stepwell._worker.envs.global_generators import TORCH, GlobalGenerators, Stream, imported_torch

_current: ContextVar[Stream | None] = ContextVar("stream", default=None)


class ThreadGenerators(GlobalGenerators):
    """Owns this process's global generators, for environments that run side by side."""

    def __init__(self) -> None:
        switching_lock = _SwitchingLock()

        class MT19937(np.random.MT19937):
            lock: Any = switching_lock  # NumPy enters this around every draw, as for `scipy.stats`.

            def __reduce__(self) -> Any:
                return np.random.MT19937, (), self.state

            def _legacy_seeding(self, seed: Any) -> None:
                # Older NumPys choose the bit generator to seed before they lock.
                with switching_lock:
                    np.random.MT19937._legacy_seeding(np.random.mtrand._rand._bit_generator, seed)  # type: ignore[arg-type]

        np.random.set_bit_generator(MT19937())  # type: ignore[attr-defined]
        self._has_torch = False
        super().__init__()
        self._switch.awaited = None
        switching_lock.switch = lambda: self._switch.activate((_current.get() or self.spare).state)
        _replace(np.random, ["seed", "get_state", "set_state"], switching_lock)
        methods = [it for it in random.__all__ if hasattr(random.Random, it)]
        _replace(random, methods, switching_lock)
        # Some libraries use this instance, and functions that they imported by name draw from it.
        vars(random._inst).update({it: getattr(random, it) for it in methods})
        self.spare = self.new()  # The first was seeded before the lock switched streams.

    def activate(self, stream: Stream) -> None:
        _current.set(stream)
        if not self._has_torch and (torch := imported_torch()):
            self._has_torch = True
            _add_torch_streams(torch)

    def bind(self, stream: Stream, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def call(argument: Any) -> Any:
            _current.set(stream)
            return function(argument)

        return call

    def seed(self, index: int, word: int) -> None:
        if index != TORCH:
            super().seed(index, word)


class _SwitchingLock:
    """A lock that calls `switch` whenever it is entered."""

    def __init__(self, switch: Callable[[], None] = lambda: None) -> None:
        self.switch = switch
        self._renew()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._renew)

    def __enter__(self) -> None:
        self._lock.acquire()
        try:
            self.switch()
        except BaseException:
            self._lock.release()
            raise

    def __exit__(self, *error: object) -> None:
        self._lock.release()

    def _renew(self) -> None:
        self._lock = threading.RLock()


def _add_torch_streams(torch: Any) -> None:
    """Give a stream of torch's generator to each environment that calls `torch.manual_seed`.

    torch has no hook for its draws alone, so all operations of such environments take the lock.
    """
    generator, on_thread = torch.default_generator, threading.local()
    states: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
    active: Stream | None = None

    def switch() -> None:
        nonlocal active
        if (stream := _current.get()) is not active:
            if active:
                states[active] = generator.get_state()
            if stream in states:
                generator.set_state(states[stream])
            active = stream

    class Locking(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(
            self, call: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            with lock:
                return call(*args, **kwargs or {})

    def lock_operations() -> None:
        if not hasattr(on_thread, "mode"):
            on_thread.mode = Locking().__enter__()
        switch()

    lock = _SwitchingLock(lock_operations)
    generator.seed()  # A fork starts with its parent's state.
    _replace(torch, ["manual_seed"], lock)


def _replace(module: Any, names: list[str], lock: _SwitchingLock) -> None:
    """Have a module's functions take the lock, also where the user has imported them by name."""

    def locked(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original, assigned=("__name__", "__doc__"))
        def call(*args: Any, **kwargs: Any) -> Any:
            with lock:
                return original(*args, **kwargs)

        call.__module__, call.__qualname__ = module.__name__, name  # So that it pickles.
        return call

    replacements = {id(getattr(module, it)): locked(it, getattr(module, it)) for it in names}
    for namespace in (vars(module), *watched_namespaces()):
        for name, value in list(namespace.items()):
            if id(value) in replacements:
                namespace[name] = replacements[id(value)]
