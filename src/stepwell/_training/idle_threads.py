"""Keeps torch's idle threads off the cores on which workers step, in SB3's own loop.

After a forward pass, OpenMP's threads spin for milliseconds in case more work comes. Using fewer
would change the bits of a run, so they are ended before each step, and start again when needed.
"""

import ctypes
from functools import cache
from typing import Any

import torch

from stepwell._training.vec_envs import Replacements, is_in_workers

_SOFT_PAUSE = 1


def steps_without_idle_threads(base: Any) -> Replacements:
    """Return methods for a vec env that end those threads first, if it steps in our workers."""
    found = Replacements()
    if is_in_workers(base) and torch.get_num_threads() > 1 and _pause():
        base.warns_of_spinning = False
        for name in "step", "step_async":
            found.add(base, name, _after_a_pause, getattr(base, name))
    return found


def _after_a_pause(base: Any, method: Any, actions: Any) -> Any:
    _pause()(_SOFT_PAUSE)
    return method(actions)


@cache
def _pause() -> Any:
    """Return OpenMP 5's function that ends idle threads, if torch is linked with one."""
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
