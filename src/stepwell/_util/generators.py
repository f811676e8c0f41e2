"""Recognises random number generators, and the functions that use Python's global one."""

import gc
import random
import sys
from typing import Any

import numpy as np


def is_generator(value: Any) -> bool:
    """Return whether a value is a random number generator of Python, NumPy or torch."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Generator):
        return True
    return isinstance(value, np.random.Generator | np.random.RandomState | random.Random)


def bit_generator_named(name: str) -> Any:
    """Return the class of NumPy bit generator that a stored state names."""
    return {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}[name]


def _functions_of_random(name: str) -> list[Any]:
    """Return a function of `random`, or all that a wrapper in its place might still call."""
    method = getattr(random._inst, name)
    if (function := getattr(random, name)) == method:
        return [function]
    bound = [it for it in gc.get_referrers(random._inst) if type(it) is type(method)]
    return [it for it in bound if it == method] or [method]


RANDOM_FUNCTIONS = [
    function
    for name in ("random", "getrandbits", "seed", "getstate", "setstate")
    for function in _functions_of_random(name)
]
"""The functions of `random` that read or change the state of its global generator."""
