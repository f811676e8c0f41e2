"""Subclasses of SB3's on-policy algorithms, which replace only the collection of rollouts."""

import logging
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import stable_baselines3
from stable_baselines3.common import env_util
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from stepwell._adapters.batched.wrapper import Sb3VecEnvWrapper
from stepwell._adapters.make_vec import find_spec
from stepwell._adapters.on_policy import experience, export
from stepwell._adapters.on_policy.playback import Playback
from stepwell._adapters.on_policy.wrapper_stack import WrapperStack
from stepwell._adapters.sb3_subproc import InCallerVecEnv, SubprocVecEnv
from stepwell._adapters.shared_objects import must_stay_in_caller, named, parts_of
from stepwell._errors import log

RouteName = Literal["workers", "caller", "lock step"]

_PLACES = {
    "workers": "with the actor in the workers",
    "caller": "with the policy in this process",
    "lock step": "by SB3's own loop, which is slower",
}


class _Route(NamedTuple):
    name: RouteName
    reason: str
    level: int = logging.INFO


class _CollectsInPool(OnPolicyAlgorithm):
    _logged_route: _Route | None = None
    _callback_used_env = False

    @property
    def rollout_route(self) -> RouteName:
        """How rollouts are taken: `"workers"`, `"caller"` or `"lock step"`. The log says why."""
        if self.env is None:
            return "lock step"
        return self._route(WrapperStack(self.env), self.rollout_buffer, self.n_steps).name

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
    ) -> bool:
        """Fill the buffer as SB3 does, and return whether training is to go on."""
        stack = WrapperStack(env)
        route = self._route(stack, rollout_buffer, n_rollout_steps)
        if route != self._logged_route:
            self._logged_route = route
            log.log(route.level, "Rollouts are taken %s: %s.", _PLACES[route.name], route.reason)
        if route.name != "lock step":
            stack.base._looks_at_threads = False  # These routes keep them off the workers' cores.
        # Statistics can't be frozen for a rollout before there are any.
        if route.name == "lock step" or stack.lacks_statistics(n_rollout_steps * env.num_envs):
            return super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps)

        self.policy.set_training_mode(False)
        rollout_buffer.reset()
        callback.on_rollout_start()
        stack = WrapperStack(env)  # The callback may have switched a normaliser on or off.
        take = experience.from_workers if route.name == "workers" else experience.from_caller
        playback = Playback(self, stack, callback, rollout_buffer)
        arguments: dict[str, Any] = {"self": self, "env": env, "callback": callback}
        arguments |= {"rollout_buffer": rollout_buffer, "n_rollout_steps": n_rollout_steps}
        goes_on = playback.run(take(self.policy, stack, n_rollout_steps), arguments)
        self._callback_used_env = playback.callback_used_env
        return goes_on

    def _route(self, stack: WrapperStack, buffer: RolloutBuffer, steps: int) -> _Route:
        if isinstance(stack.base, Sb3VecEnvWrapper):
            return _Route("lock step", "a batched simulator steps all its environments at once")
        if isinstance(stack.base, InCallerVecEnv):
            return _Route("lock step", "a callback may change what the environments share with it")
        if reason := stack.obstacle() or self._obstacle(buffer, steps):
            return _Route("lock step", reason, logging.WARNING)
        if reason := export.obstacle(self.policy):
            return _Route("caller", reason)
        return _Route("workers", "the policy is an MLP, which NumPy can run")

    def _obstacle(self, buffer: RolloutBuffer, steps: int) -> str | None:
        if self.use_sde:
            return "gSDE keeps noise for each environment, and so needs all of them in each call"
        if type(buffer).add not in (RolloutBuffer.add, DictRolloutBuffer.add):
            return f"{type(buffer).__name__} has its own add"
        if steps != buffer.buffer_size:
            return f"{steps} steps were asked for, and the buffer holds {buffer.buffer_size}"
        if self._callback_used_env:
            return (
                "a callback used the training environments in _on_step, and found them at the end "
                "of the rollout; to keep the speed, use them in _on_rollout_start or read `infos`"
            )
        return None

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_logged_route", "_callback_used_env"]


class PPO(_CollectsInPool, stable_baselines3.PPO):
    """SB3's PPO, whose rollouts run in the workers with no wait after each step.

        envs = stepwell.sb3.make_vec_env("HalfCheetah-v5", 8)
        stepwell.sb3.PPO("MlpPolicy", envs).learn(1_000_000)

    Its arguments, training and files are SB3's. Callbacks get every step, but after the rollout.
    `VecNormalize`'s observation statistics change between rollouts, and not within one. What can't
    be done right in this way uses SB3's own loop: see `rollout_route`.
    """

    __module__ = "stepwell.sb3"


class A2C(_CollectsInPool, stable_baselines3.A2C):
    """SB3's A2C, whose rollouts run in the workers. It differs from SB3's as `PPO` does."""

    __module__ = "stepwell.sb3"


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
    """Do as SB3's `make_vec_env`, but with Stepwell's `SubprocVecEnv` where that is safe.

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
