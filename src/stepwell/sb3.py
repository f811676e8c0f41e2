"""Vector environments for Stable-Baselines3. Needs the extra `sb3`."""

from stepwell._adapters.batched.wrapper import Sb3VecEnvWrapper
from stepwell._adapters.sb3_subproc import SubprocVecEnv

__all__ = ["Sb3VecEnvWrapper", "SubprocVecEnv"]
