"""Chooses how many threads the kernels use. That changes no result."""

import torch

_WORK_FOR_A_THREAD = 250_000
"""The multiplications of a forward pass for which one more thread helps, if it is awake."""
_WORK_TO_WAKE_A_THREAD = 10_000_000


def for_many_passes(work: int, cores: int) -> int:
    """Return the threads for passes that follow each other, each of this many multiplications."""
    return max(1, min(work // _WORK_FOR_A_THREAD, torch.get_num_threads(), cores))


def for_one_pass(work: int, cores: int) -> int:
    """Return the threads for a single pass, which must first wake them."""
    return 1 if work < _WORK_TO_WAKE_A_THREAD else for_many_passes(work, cores)
