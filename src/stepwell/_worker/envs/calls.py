"""Finds out whether a `call` has changed an instance, so that later instances need it too."""

import random
import zlib
from typing import Any

import numpy as np

from stepwell._protocol.payloads import ByReference
from stepwell._protocol.settings import Setting
from stepwell._worker.envs.carry.originals import contents
from stepwell._worker.envs.instance import Instance


class CallWatcher:
    """Makes one environment's calls, and says which of them new instances need too.

    If it `compares`, it reads the environment's attributes before and after each call.
    """

    def __init__(self, compares: bool) -> None:
        self._compares = compares
        self._getters: set[str] = set()
        """The methods that have returned a value for no arguments, as `action_masks` does."""

    def make(self, instance: Instance, call: Setting) -> tuple[Any, bool]:
        """Return the result of a call, and whether to repeat the call on new instances."""
        is_getter = not call.has_arguments and call.name in self._getters
        if is_getter or not self._compares:
            before = None
        else:
            before = instance.run(_digest, ByReference(None))
        result = instance.apply(call)
        if not call.has_arguments and result is not None:
            self._getters.add(call.name)
            return result, False
        # A change to a native simulator shows in no attribute.
        if call.has_arguments and (result is None or call.name.startswith("set")):
            return result, True
        return result, before is not None and before != instance.run(_digest, ByReference(None))


def _digest(env: Any, _: None) -> int:
    """Return a number that changes with whatever the environment's layers hold."""
    return hash(tuple([(place, _fingerprint(value)) for place, value in contents(env)]))


def _fingerprint(value: Any) -> Any:
    kind = type(value)
    if kind is np.ndarray:
        return zlib.crc32(value.tobytes())
    if kind is np.random.Generator:
        return repr(value.bit_generator.state)
    if kind is random.Random:
        return value.getstate()
    if kind is set:
        return frozenset(value)
    if kind is str or kind is bytes:
        return value
    return repr(value) if issubclass(kind, int | float | np.generic) else id(value)
