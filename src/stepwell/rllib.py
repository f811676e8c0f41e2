"""Environments for RLlib's old and new API stacks. Needs the extra `rllib`."""

try:
    from stepwell._adapters.rllib_base_env import PoolBaseEnv
    from stepwell._adapters.rllib_runners import configure
except ModuleNotFoundError as error:
    error.msg += '. stepwell.rllib needs its extra: pip install "stepwell[rllib]"'
    raise

__all__ = ["PoolBaseEnv", "configure"]
