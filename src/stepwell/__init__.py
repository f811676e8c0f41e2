"""Step many reinforcement-learning environments in parallel, with the same numbers as a loop."""

from stepwell._adapters.cached import CachedEnvWrapper
from stepwell._adapters.evaluation import Evaluation, evaluate
from stepwell._adapters.gymnasium import AsyncVectorEnv, MOAsyncVectorEnv
from stepwell._adapters.make_vec import make_vec
from stepwell._adapters.multi_agent import MultiAgentVectorEnv
from stepwell._errors import EnvTimeoutError, PackingWarning, ReplayError, WorkerDiedError
from stepwell._pool.batch import Batch
from stepwell._pool.multi_agent_batch import MultiAgentBatch
from stepwell._pool.options import PoolOptions
from stepwell._pool.pool import Pool
from stepwell._pool.statistics import Statistics

__version__ = "0.1.0"

__all__ = [
    "AsyncVectorEnv",
    "Batch",
    "CachedEnvWrapper",
    "EnvTimeoutError",
    "Evaluation",
    "MOAsyncVectorEnv",
    "MultiAgentBatch",
    "MultiAgentVectorEnv",
    "PackingWarning",
    "Pool",
    "PoolOptions",
    "ReplayError",
    "Statistics",
    "WorkerDiedError",
    "evaluate",
    "make_vec",
]
