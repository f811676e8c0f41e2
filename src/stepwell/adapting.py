"""What an adapter for another trainer needs besides `Pool`.

An adapter fixes the autoreset mode that its trainer assumes, and reshapes each `Batch`:

    pool = stepwell.Pool(env_fns, **for_trainer(options, "MyTrainer", AutoresetMode.SAME_STEP))
    tree = Tree(pool.single_observation_space)
    batch = pool.step(OnePerEnv(actions))
    observations = [tree.row(batch.obs, row) for row in range(len(batch))]
"""

from stepwell._adapters.env_proxy import EnvProxy
from stepwell._adapters.fixed_options import for_trainer, require_kind
from stepwell._buffers.actions import OnePerEnv
from stepwell._buffers.tree import Tree
from stepwell._pool.commands import Seed
from stepwell._pool.lenient import LenientPool
from stepwell._pool.options import ResetOptions
from stepwell._pool.pool import EnvFactory

__all__ = [
    "EnvFactory",
    "EnvProxy",
    "LenientPool",
    "OnePerEnv",
    "ResetOptions",
    "Seed",
    "Tree",
    "for_trainer",
    "require_kind",
]
