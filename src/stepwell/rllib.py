"""Environments for RLlib's old and new API stacks. Needs the extra `rllib`."""

from stepwell._adapters.rllib_base_env import PoolBaseEnv
from stepwell._adapters.rllib_runners import configure

__all__ = ["PoolBaseEnv", "configure"]
