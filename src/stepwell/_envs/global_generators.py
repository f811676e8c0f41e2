"""Seeds `random` and `numpy.random` in Stepwell's own processes, and detects their use."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np

_State = tuple[tuple[int, ...], int]
"""A Mersenne Twister's key and position."""

# Subworkers replace the functions of both modules.
_get_python_state, _get_numpy_state = random.getstate, np.random.get_state

# A factory that leaves the generator further along than this is taken to have seeded it.
_SEARCH_CHUNKS, _CHUNK = 16, 1 << 16


class _Generator(NamedTuple):
    """Holds the functions that seed and read one global generator."""

    name: str
    seed: Callable[[Any], None]
    state: Callable[[], _State]


def _python_state() -> _State:
    words = _get_python_state()[1]
    return words[:-1], words[-1]


def _numpy_state() -> _State:
    state: Any = _get_numpy_state(legacy=False)["state"]
    return (tuple(state["key"].tolist()), state["pos"]) if "key" in state else ((), 0)


_GENERATORS = (
    _Generator("random", random.seed, _python_state),
    _Generator("numpy.random", np.random.seed, _numpy_state),
)


def global_states() -> list[_State]:
    """Return the state of the generator of `random`, and of that of `numpy.random`."""
    return [generator.state() for generator in _GENERATORS]


def global_seeds(seed: int, env_id: int) -> list[int]:
    """Derive a seed for each of the two, on streams that no environment is given."""
    words = np.random.SeedSequence([seed, env_id, 0x57E9]).generate_state(len(_GENERATORS))
    return [int(word) for word in words]


class Generators(Protocol):
    """Looks after the generators that an environment gets from `random` and `numpy.random`."""

    def constructing(self) -> AbstractContextManager[None]: ...

    def follow(self, seed: int, env_id: int) -> None: ...


class GlobalGenerators:
    """Makes the global generators differ between workers, and repeat in a seeded run.

    One that a factory seeds is left alone. `used` is right only if `watched` is true, which costs
    time at every seeded reset.
    """

    def __init__(self, watched: bool = False) -> None:
        self._detects_use = watched
        self._ours_to_seed = list(_GENERATORS)
        self._used: str | None = None
        self._fresh = False
        self.overlooks_next_change = False
        self._remember()

    @contextmanager
    def constructing(self) -> Iterator[None]:
        """Wrap the call of a factory, and stop seeding any generator that it seeds."""
        if not self._fresh:
            # A fork starts with its parent's state, and the factory's imports may have seeded.
            for generator in _GENERATORS:
                generator.seed(None)
            self._fresh = True
            self._remember()
        self.used()
        before = self._states
        try:
            yield
        finally:
            self._remember()
            self._ours_to_seed = [
                generator
                for generator in self._ours_to_seed
                if _only_drew(before[generator.name], self._states[generator.name])
            ]

    def follow(self, seed: int, env_id: int) -> None:
        """Seed the generators for a reset with `seed`."""
        if self._detects_use:
            self.used()
        for generator, word in zip(_GENERATORS, global_seeds(seed, env_id), strict=True):
            if generator in self._ours_to_seed:
                generator.seed(word)
        if self._detects_use:
            self._remember()

    def used(self) -> str | None:
        """Return the name of a generator that an environment has used since it was built."""
        known, modules = self._states, self._modules
        self._remember()
        if self.overlooks_next_change:
            known, self.overlooks_next_change = self._states, False
        for name, state in self._states.items():
            # Importing torch draws too. An environment that draws will be seen to do so again.
            if state != known[name] and modules == self._modules:
                self._used = name
        return self._used

    def _remember(self) -> None:
        self._states = {generator.name: generator.state() for generator in _GENERATORS}
        self._modules = len(sys.modules)


def _only_drew(before: _State, after: _State) -> bool:
    """Return whether a generator got from one state to the other without being seeded.

    Drawing leaves a generator further along its stream; seeding puts it on another.
    """
    if before[0] == after[0]:
        return True
    if not after[0]:
        return False
    target = _twister(after).random_raw(4).tobytes()
    stream, seen = _twister(before), b""
    for _ in range(_SEARCH_CHUNKS):
        seen = seen[-len(target) :] + stream.random_raw(_CHUNK).tobytes()
        if target in seen:
            return True
    return False


def _twister(state: _State) -> Any:
    twister: Any = np.random.MT19937(0)
    twister.state = {"bit_generator": "MT19937", "state": {"key": state[0], "pos": state[1]}}
    return twister
