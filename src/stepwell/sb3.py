"""Vector environments and faster PPO and A2C for Stable-Baselines3. Needs the extra `sb3`."""

try:
    from stepwell._adapters.batched.wrapper import Sb3VecEnvWrapper
    from stepwell._adapters.on_policy.algorithms import A2C, PPO, make_vec_env
    from stepwell._adapters.sb3_subproc import SubprocVecEnv
except ModuleNotFoundError as error:
    error.msg += '. stepwell.sb3 needs its extra: pip install "stepwell[sb3]"'
    raise

__all__ = ["A2C", "PPO", "Sb3VecEnvWrapper", "SubprocVecEnv", "make_vec_env"]
