"""Drop-in replacements for Stable-Baselines3's `make_vec_env` and `make_atari_env`."""

from collections.abc import Callable
from typing import Any

from stable_baselines3.common import env_util
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.vec_env import VecEnv

from stepwell._adapters.make_vec import find_spec
from stepwell._adapters.sb3_subproc import InCallerVecEnv, SubprocVecEnv
from stepwell._adapters.shared_objects import must_stay_in_caller, named, parts_of


def make_vec_env(
    env_id: str | Callable[..., Any],
    n_envs: int = 1,
    seed: int | None = None,
    start_index: int = 0,
    monitor_dir: str | None = None,
    wrapper_class: Callable[..., Any] | None = None,
    env_kwargs: dict[str, Any] | None = None,
    vec_env_cls: Any = None,
    vec_env_kwargs: dict[str, Any] | None = None,
    monitor_kwargs: dict[str, Any] | None = None,
    wrapper_kwargs: dict[str, Any] | None = None,
) -> VecEnv:
    """Build a vec env as SB3's `make_vec_env` does, but in parallel where that is safe.

    If workers would get a copy of a mutable argument or of the script's code, the environments stay
    in this process. Naming `vec_env_cls`, or any option of the pool, asks for workers regardless:

        make_vec_env("CartPole-v1", 8, vec_env_kwargs={"on_failure": "replay"})
    """
    if not (vec_env_cls or vec_env_kwargs):
        shared = parts_of(find_spec(env_id)) if isinstance(env_id, str) else {"env_id": env_id}
        shared |= named("the argument", env_kwargs) | named("Monitor's argument", monitor_kwargs)
        shared |= {"wrapper_class": wrapper_class} | named("the wrapper's argument", wrapper_kwargs)
        if must_stay_in_caller(shared, 'vec_env_kwargs={"workers": "auto"}'):
            vec_env_cls = InCallerVecEnv
    vec_env_cls = vec_env_cls or SubprocVecEnv
    return env_util.make_vec_env(
        *(env_id, n_envs, seed, start_index, monitor_dir, wrapper_class, env_kwargs),
        *(vec_env_cls, vec_env_kwargs, monitor_kwargs, wrapper_kwargs),
    )


def make_atari_env(
    env_id: str | Callable[..., Any],
    n_envs: int = 1,
    seed: int | None = None,
    start_index: int = 0,
    monitor_dir: str | None = None,
    wrapper_kwargs: dict[str, Any] | None = None,
    env_kwargs: dict[str, Any] | None = None,
    vec_env_cls: Any = None,
    vec_env_kwargs: dict[str, Any] | None = None,
    monitor_kwargs: dict[str, Any] | None = None,
) -> VecEnv:
    """Build a vec env of Atari games, by calling `make_vec_env` with SB3's `AtariWrapper`."""
    return make_vec_env(
        *(env_id, n_envs, seed, start_index, monitor_dir, AtariWrapper, env_kwargs),
        *(vec_env_cls, vec_env_kwargs, monitor_kwargs, wrapper_kwargs),
    )
