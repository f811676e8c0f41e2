"""Warns when torch's idle threads would take the cores on which workers step.

After each forward pass, OpenMP's threads spin for some milliseconds in case more work comes.
"""

import os
from functools import cache

import torch

from stepwell import Pool, usable_cores
from stepwell._adapters.logs import log


def _local_workers(pool: Pool) -> int:
    is_local = pool.options["workers"] != 0 and pool.options["backend"] != "ray"
    return len(set(pool.worker_of)) if is_local else 0


def note_spinning(pool: Pool) -> None:
    """Log the remedy, once in a process, if torch's threads and the workers exceed the cores."""
    may_spin = os.environ.get("OMP_WAIT_POLICY", "").lower() != "passive"
    workers = _local_workers(pool)
    if may_spin and workers and torch.get_num_threads() > max(usable_cores() - workers, 0) + 1:
        _log_remedy()


@cache
def _log_remedy() -> None:
    log.warning(
        "torch's idle threads spin on the cores that the workers need. For an MLP use "
        "stepwell.sb3.PPO or A2C, or call torch.set_num_threads(1). For a large network, start "
        "Python with OMP_WAIT_POLICY=passive."
    )
