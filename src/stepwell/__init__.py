"""Step many reinforcement-learning environments in parallel, with the same numbers as a loop."""

from _stepwell_run.hooks import install
from stepwell._backends.process.allowance import usable_cores
from stepwell._errors import (
    ContextError,
    EnvExitError,
    EnvTimeoutError,
    ReplayError,
    StateWarning,
    StepwellError,
    WorkerDiedError,
)
from stepwell._native import accelerated
from stepwell._pool.batch import Batch
from stepwell._pool.multi_agent_batch import EnvResult, MultiAgentBatch
from stepwell._pool.options import PoolOptions
from stepwell._pool.pending_call import PendingCall
from stepwell._pool.playing import Progress
from stepwell._pool.pool import Pool
from stepwell._pool.rollouts.rollout import MultiAgentRollout, Rollout
from stepwell._pool.state_dicts.state_dict import load_state_dict, state_dict
from stepwell._pool.statistics import EnvStatus, Statistics
from stepwell._pool.storage.snapshot import Snapshot
from stepwell._worker.rollouts.actors import PolicyOutput

# isort: split
# The adapters import the names above from this module, and then those of `adapting`.
from stepwell import adapting  # noqa: F401

# isort: split
from stepwell._adapters.agent_rows import AgentRows
from stepwell._adapters.cached import CachedEnvWrapper
from stepwell._adapters.evaluation.episodes import Episode, Evaluation
from stepwell._adapters.evaluation.evaluate import evaluate
from stepwell._adapters.gymnasium import AsyncVectorEnv, MOAsyncVectorEnv
from stepwell._adapters.make_vec import make_vec
from stepwell._adapters.multi_agent import MultiAgentVectorEnv
from stepwell._adapters.sync import SyncVectorEnv
from stepwell._pool.storage.replay import replay

__version__ = "0.2.0"

__all__ = [
    "AgentRows",
    "AsyncVectorEnv",
    "Batch",
    "CachedEnvWrapper",
    "ContextError",
    "EnvExitError",
    "EnvResult",
    "EnvStatus",
    "EnvTimeoutError",
    "Episode",
    "Evaluation",
    "MOAsyncVectorEnv",
    "MultiAgentBatch",
    "MultiAgentRollout",
    "MultiAgentVectorEnv",
    "PendingCall",
    "PolicyOutput",
    "Pool",
    "PoolOptions",
    "Progress",
    "ReplayError",
    "Rollout",
    "Snapshot",
    "StateWarning",
    "Statistics",
    "StepwellError",
    "SyncVectorEnv",
    "WorkerDiedError",
    "accelerated",
    "evaluate",
    "install",
    "load_state_dict",
    "make_vec",
    "replay",
    "state_dict",
    "usable_cores",
]


def __getattr__(name: str) -> object:
    """Import `stepwell.aio` on its first use, since asyncio is slow to import."""
    if name == "aio":
        import stepwell.aio

        return stepwell.aio
    raise AttributeError(f"module 'stepwell' has no attribute {name!r}")
