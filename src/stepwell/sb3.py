"""Vector environments and faster algorithms for Stable-Baselines3. Needs the extra `sb3`."""

from typing import TYPE_CHECKING

try:
    from stepwell._adapters.batched.wrapper import Sb3VecEnvWrapper
    from stepwell._adapters.sb3_make_vec_env import make_atari_env, make_vec_env
    from stepwell._adapters.sb3_subproc import SubprocVecEnv
    from stepwell._training.kernels import accelerated
    from stepwell._training.off_policy.algorithms import DDPG, DQN, SAC, TD3
    from stepwell._training.on_policy.algorithms import A2C, PPO
except ModuleNotFoundError as error:
    error.msg += '. stepwell.sb3 needs its extra: pip install "stepwell[sb3]"'
    raise

if TYPE_CHECKING:
    from stepwell._training.on_policy.maskable import MaskablePPO as MaskablePPO

__all__ = [
    "A2C",
    "DDPG",
    "DQN",
    "PPO",
    "SAC",
    "TD3",
    "Sb3VecEnvWrapper",
    "SubprocVecEnv",
    "accelerated",
    "make_atari_env",
    "make_vec_env",
]


def __getattr__(name: str) -> object:
    """Import `MaskablePPO` on its first use, since it needs sb3-contrib."""
    if name == "MaskablePPO":
        from stepwell._training.on_policy.maskable import MaskablePPO

        return MaskablePPO
    raise AttributeError(f"module 'stepwell.sb3' has no attribute {name!r}")
