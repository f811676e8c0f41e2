"""Helpers for writing an adapter from `Pool` to another trainer.

An adapter fixes the autoreset mode that its trainer assumes, and reshapes each `Batch`:

    pool = stepwell.Pool(env_fns, **for_trainer(options, "MyTrainer", AutoresetMode.SAME_STEP))
    tree = Tree(pool.single_observation_space)
    batch = pool.step(OnePerEnv(actions))
    observations = [tree.row(batch.obs, row) for row in range(len(batch))]
"""

from stepwell._buffers.actions import OnePerEnv
from stepwell._buffers.copying import copy_value
from stepwell._buffers.info_columns import batch_infos
from stepwell._buffers.tree import Tree
from stepwell._errors import error_of
from stepwell._pool.assembly import checked_factories
from stepwell._pool.commands import Seed
from stepwell._pool.in_process import InProcess
from stepwell._pool.options import ResetOptions, resolve
from stepwell._pool.pool import EnvFactory
from stepwell._pool.state_dicts.sb3_learn import is_resuming
from stepwell._util.attributes import get_attribute
from stepwell._util.whole_files import keep_whole
from stepwell._worker.envs.builder import Copies
from stepwell._worker.rollouts.outcomes import NEW_LIFE

# isort: split
# These are built on the names above, which they import from this module.
from stepwell._adapters.env_proxy import EnvProxy
from stepwell._adapters.fixed_options import for_trainer, require_kind

__all__ = [
    "NEW_LIFE",
    "Copies",
    "EnvFactory",
    "EnvProxy",
    "InProcess",
    "OnePerEnv",
    "ResetOptions",
    "Seed",
    "Tree",
    "batch_infos",
    "checked_factories",
    "copy_value",
    "error_of",
    "for_trainer",
    "get_attribute",
    "is_resuming",
    "keep_whole",
    "require_kind",
    "resolve",
]
