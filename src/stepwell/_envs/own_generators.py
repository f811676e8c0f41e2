"""Gives each environment that shares a process its own `random` and `numpy.random`.

Many text environments call `random.seed(seed)` in `reset`, and then draw. Side by side on threads
or tasks, they would take each other's numbers. So in such a worker the functions of both modules
are replaced by ones that use the generator of the environment that calls them.
"""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

import numpy as np

from stepwell._envs.global_generators import global_seeds, global_states

_MODULES: tuple[Any, ...] = random, np.random
_KINDS: tuple[Any, ...] = random.Random, np.random.RandomState
_SEEDING = "seed", "setstate", "set_state"

_current: ContextVar["OwnGenerators | None"] = ContextVar("generators", default=None)


class OwnGenerators:
    """One environment's generators, seeded as `GlobalGenerators` seeds those of a process."""

    def __init__(self, shared: "SharedGenerators") -> None:
        self._shared = shared
        self._seeds: list[int | None] = [None, None]
        self._generators: list[Any] = [None, None]  # Most environments never need them.
        self._seeded: set[int] = set()
        self._seeded_by_factory: set[int] = set()

    @contextmanager
    def constructing(self) -> Iterator[None]:
        """Wrap the call of a factory, from which on this thread or task uses these generators."""
        _current.set(self)
        self._seeded.clear()
        yield
        self._seeded_by_factory |= self._seeded

    def follow(self, seed: int, env_id: int) -> None:
        for index, word in enumerate(global_seeds(seed, env_id)):
            if index not in self._seeded_by_factory:
                self._seeds[index], self._generators[index] = word, None

    def method(self, index: int, name: str) -> Any:
        """Return a method of one of the generators."""
        if self._generators[index] is None:
            self._generators[index] = _KINDS[index](self._seeds[index])
        if name in _SEEDING:
            self._seeded.add(index)
            self._shared.note_seeding(index)
        return getattr(self._generators[index], name)


class SharedGenerators:
    """Replaces the modules' functions, and notices draws that still reach their own generators."""

    def __init__(self) -> None:
        self._at_first_seeding: dict[int, Any] = {}
        for index, (module, kind) in enumerate(zip(_MODULES, _KINDS, strict=True)):
            module.seed(None)  # A fork starts with its parent's state.
            for name in module.__all__:
                if hasattr(kind, name):
                    setattr(module, name, _redirected(index, name, getattr(module, name)))

    def note_seeding(self, index: int) -> None:
        if index not in self._at_first_seeding:
            self._at_first_seeding[index] = global_states()[index]

    def missed_seeding(self) -> str | None:
        """Return the name of a module that environments seed, if something else draws from it."""
        for index, state in list(self._at_first_seeding.items()):
            if global_states()[index] != state:
                return str(_MODULES[index].__name__)
        return None


class TorchWatch:
    """Notices the use of torch's global generator, which can't be given to each environment."""

    def __init__(self) -> None:
        self._first_seed: int | None = None

    def is_seeded_and_drawn_from(self) -> bool:
        """Return whether it has been seeded since the first look, and has moved on from there."""
        torch = sys.modules.get("torch")
        if torch is None or getattr(torch.__spec__, "_initializing", False):
            return False
        seed, state = torch.initial_seed(), torch.get_rng_state()
        if self._first_seed is None:
            self._first_seed = seed
        if seed == self._first_seed or seed != torch.initial_seed():
            return False
        return not state.equal(torch.Generator().manual_seed(seed).get_state())


def _redirected(index: int, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original, assigned=("__name__", "__doc__"), updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        own = _current.get()
        return (own.method(index, name) if own else original)(*args, **kwargs)

    call.__module__, call.__qualname__ = _MODULES[index].__name__, name  # So that it pickles.
    return call
