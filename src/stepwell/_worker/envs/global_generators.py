"""Gives each environment its own stream of the global generators of `random`, NumPy and torch.

A stream is put into the generators before each call of its environment, so it makes no difference
which environments share a process, or when they first draw. A pool never touches the caller's.
"""

import random
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from stepwell._native import fastest
from stepwell._worker.envs import generator_memory

RANDOM, NUMPY, TORCH = _ALL = range(3)

_STATE_BYTES = 4096
_TWISTER_WORDS = 624
# A factory that leaves a generator further along than this is taken to have seeded it.
_SEARCH_CHUNKS, _CHUNK = 16, 1 << 16


class GlobalGenerators:
    """Owns this process's global generators, for environments that run one after another."""

    def __init__(self) -> None:
        self._each: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._switch = fastest(generator_memory.Switch)(
            [bytearray(_STATE_BYTES), None], random._inst, self._add_torch
        )
        self._switch.regions.extend([*generator_memory.of_random(), *generator_memory.of_numpy()])
        self._numpy_kind = type(np.random.get_bit_generator())  # type: ignore[attr-defined]
        self._unused: list[list[Any]] = []
        """The states of streams that are gone, which still own their generators."""
        self._switch.awaited = "torch"
        self._knows_torch = True
        self.spare = self.new()
        """For what belongs to no environment, such as the imports of a factory's module."""

    def new(self) -> "Stream":
        """Return a stream that nothing else has, and make it the active one."""
        stream = Stream(self, self._unused.pop() if self._unused else self._new_state())
        self._each.add(stream)
        weakref.finalize(stream, self._unused.append, stream.state).atexit = False
        stream.seed(np.random.SeedSequence())
        return stream

    def activate(self, stream: "Stream") -> None:
        self._switch.activate(stream.state)

    def bind(self, stream: "Stream", function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Return a function of one argument that activates the stream first."""
        return partial(self._switch.call, stream.state, function)

    def seed(self, index: int, word: int) -> None:
        """Seed one generator of the active stream."""
        if index != TORCH:
            (random, np.random)[index].seed(word)
        elif torch := imported_torch():
            torch.default_generator.manual_seed(word)

    def mark(self, index: int) -> Any:
        """Return what `_was_seeded` needs to know of one generator of the active stream."""
        if index == TORCH:
            return imported_torch() and imported_torch().initial_seed()
        if index == RANDOM:
            return random.getstate()[1]
        state: Any = np.random.get_state(legacy=False)["state"]
        return (*state["key"].tolist(), state["pos"]) if "key" in state else ()

    def obstacle(self) -> str | None:
        """Return why environments can't be given streams here, as the end of a sentence."""
        return None if self._knows_torch else "have a torch whose generator can't be switched"

    def _new_state(self) -> list[Any]:
        """Return a state that is fit to use once it has been seeded."""
        pointers = generator_memory.new_random_pointers()
        pointers += generator_memory.new_numpy_pointers(self._numpy_kind)
        return [bytearray(pointers.ljust(_STATE_BYTES, b"\0")), None]

    def _add_torch(self) -> None:
        """Give every stream a part for torch, now that it has been imported."""
        if (torch := imported_torch()) is None:
            return
        switch, generator = self._switch, torch.default_generator
        start, found = sum(map(len, switch.regions)), generator_memory.of_torch()
        switch.awaited, self._knows_torch = None, bool(found)
        for region in found:
            of_active = bytes(region)
            for stream in self._each:
                generator.manual_seed(stream.words[TORCH])
                stream.state[0][start : start + len(region)] = region
            region[:] = of_active
            switch.regions.append(region)


class Stream:
    """One state of the three generators. It differs from all others, and repeats in a seeded run.

    A generator that the environment's factory seeds is left alone from then on.
    """

    words: list[int]
    """The latest seed of each generator."""

    def __init__(self, streams: GlobalGenerators, state: list[Any]) -> None:
        self.state = state
        self.activate = partial(streams.activate, self)
        self.bind = partial(streams.bind, self)
        self._streams = streams
        self._ours_to_seed = list(_ALL)

    def follow(self, seed: int, env_id: int, purpose: int = 0) -> None:
        """Activate the stream, and seed it for a reset with `seed`."""
        self.seed(np.random.SeedSequence([seed, env_id, 0x57E9 + purpose]))

    def seed(self, sequence: np.random.SeedSequence) -> None:
        self.words = sequence.generate_state(len(_ALL)).tolist()
        self.activate()
        for index in self._ours_to_seed:
            self._streams.seed(index, self.words[index])

    def seed_torch(self, seed: int) -> None:
        """Seed torch's generator alone, in the active stream."""
        self._streams.seed(TORCH, seed)

    @contextmanager
    def constructing(self) -> Iterator[None]:
        """Wrap the call of a factory, and stop seeding any generator that it seeds."""
        self.activate()
        before = list(map(self._streams.mark, _ALL))
        yield
        after = list(map(self._streams.mark, _ALL))
        self._ours_to_seed = [it for it in _ALL if not _was_seeded(it, before[it], after[it])]
        if after[TORCH] is not None and before[TORCH] is None and TORCH in self._ours_to_seed:
            self.seed_torch(self.words[TORCH])


def imported_torch() -> Any:
    """Return torch, if it has been imported to the end."""
    torch = sys.modules.get("torch")
    return None if torch is None or getattr(torch.__spec__, "_initializing", False) else torch


def _was_seeded(index: int, before: Any, after: Any) -> bool:
    """Return whether a generator got from one mark to the other by more than drawing.

    Drawing leaves a twister further along its stream; seeding puts it on another.
    """
    if index == TORCH:
        # If the factory imported it: torch seeds itself with 53 random bits, and people with fewer.
        return after is not None and after != before and (before is not None or after < 1 << 32)
    if before[:_TWISTER_WORDS] == after[:_TWISTER_WORDS] or not (before and after):
        return not after
    target = _twister(after).random_raw(4).tobytes()
    stream, seen = _twister(before), b""
    for _ in range(_SEARCH_CHUNKS):
        seen = seen[-len(target) :] + stream.random_raw(_CHUNK).tobytes()
        if target in seen:
            return False
    return True


def _twister(mark: tuple[int, ...]) -> Any:
    twister: Any = np.random.MT19937(0)
    twister.state = {"bit_generator": "MT19937", "state": {"key": mark[:-1], "pos": mark[-1]}}
    return twister
