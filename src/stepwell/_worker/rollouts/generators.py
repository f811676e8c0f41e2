"""Gives each copy of a policy its own random numbers.

A worker gets a copy of the policy, and so of any generator in it. Left alone, every worker would
draw the same numbers, and would draw them again in every rollout.
"""

import random
import sys
from typing import Any

import numpy as np


def draw_seed(generator: Any) -> int:
    """Return a number from the caller's generator, which so moves on with every rollout."""
    if isinstance(generator, np.random.Generator | np.random.RandomState):
        return int.from_bytes(generator.bytes(8))
    if isinstance(generator, random.Random):
        return generator.getrandbits(64)
    return int(
        sys.modules["torch"]
        .empty((), dtype=int, device=generator.device)
        .random_(generator=generator)
    )


def derived(seed: int, env_id: int, step: int) -> int:
    """Return a seed that depends on all three numbers."""
    return int(np.random.SeedSequence([seed, env_id, step]).generate_state(1, np.uint64)[0])


def reseed(generator: Any, seed: int, env_id: int, step: int) -> None:
    """Put a copy of a generator on a stream that depends on all three numbers."""
    own = derived(seed, env_id, step)
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(own).state
    elif isinstance(generator, np.random.RandomState):
        generator.seed(divmod(own, 1 << 32))
    elif isinstance(generator, random.Random):
        generator.seed(own)
    else:
        generator.manual_seed(own)
