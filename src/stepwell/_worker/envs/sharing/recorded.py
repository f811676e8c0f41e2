"""Records an instance's first calls, so that one in another process can be brought to its state."""

import random
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from numpy.random import bit_generator

from stepwell._buffers.copying import copy_value
from stepwell._protocol.payloads import ByReference, Payload
from stepwell._util.digests import Digester
from stepwell._worker.envs.instance import Instance

_SEED_PYTHON = random.Random.seed
_RECORDED = "reset", "run", "carry", "apply", "generator_state", "set_generator_state"


def fix_entropy(env: Any, seed: int | None) -> None:
    """Seed each new generator that is given no seed from `seed`. `None` undoes this."""
    source = secrets.randbits if seed is None else random.Random(seed).getrandbits
    vars(bit_generator)["randbits"] = source

    def seed_python(self: Any, a: Any = None, version: int = 2) -> None:
        _SEED_PYTHON(self, source(128) if a is None else a, version)

    random.Random.seed = _SEED_PYTHON if seed is None else seed_python  # type: ignore[method-assign]


@dataclass(frozen=True)
class FixedFactory:
    """A factory's payload that fixes the entropy once it is open, and shows it to `on_open`."""

    factory: Payload
    seed: int
    on_open: Callable[[Any], None] | None = None

    def open(self) -> Any:
        factory = self.factory.open()
        if self.on_open:
            self.on_open(factory)
        fix_entropy(None, self.seed)
        return factory


class _Call(NamedTuple):
    method: str
    arguments: tuple[Any, ...]
    seed: int
    digest: bytes | None


class RecordedInstance:
    """An `Instance` whose calls go through `watch(self, method, *arguments)`, until it is released.

    Attributes:
        inner: The instance that gets the calls.
        rebuild: Builds the same again, given a function that takes a `Builder`'s arguments.
        done: The methods that have been called.
    """

    def __init__(
        self, env_id: int, inner: Instance, rebuild: Callable[[Any], Any], watch: Callable[..., Any]
    ) -> None:
        self.env_id, self.inner, self.rebuild = env_id, inner, rebuild
        self.done: set[str] = set()
        self.is_closed = False
        self._calls: list[_Call] = []
        self.step: Any = partial(watch, self, "step")
        for method in _RECORDED:
            setattr(self, method, partial(watch, self, method))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def close(self) -> None:
        self.is_closed = True
        self.inner.close()

    def record(self, method: str, arguments: tuple[Any, ...]) -> Any:
        """Make a call in a way that can be repeated, even if it takes no seed."""
        kept = copy_value(arguments) if method == "step" else arguments
        seed, digest = secrets.randbits(64), None
        self.done.add(method)
        fix_entropy(None, seed)
        try:
            result = getattr(self.inner, method)(*arguments)
            digest = _digest(method, result)
            return result
        finally:
            fix_entropy(None, None)
            self._calls.append(_Call(method, kept, seed, digest))

    def take_back(self) -> tuple[Any, ...]:
        """Forget the latest call, and return its arguments as they were."""
        return self._calls.pop().arguments

    def repeat(self) -> bool:
        """Make the recorded calls on `inner`, and return whether they gave the same results."""
        is_alike = True
        for method, arguments, seed, digest in self._calls:
            self.inner.run(fix_entropy, ByReference(seed))
            now = None
            with suppress(Exception):
                now = _digest(method, getattr(self.inner, method)(*arguments))
            is_alike &= now == digest
        self.inner.run(fix_entropy, ByReference(None))
        return is_alike

    def release(self) -> None:
        """Have all calls go straight to `inner`, also those through a `step` that has been kept."""
        self.step.__setstate__((self.inner.step, (), None, None))
        for method in ("step", *_RECORDED):
            setattr(self, method, getattr(self.inner, method))
        self._calls.clear()


def _digest(method: str, result: Any) -> bytes | None:
    """Digest what a reset or a step has shown, but for its info, which often holds a time."""
    if method in ("reset", "step") and type(result) is tuple:
        return Digester()(result[:-1])
    return None
