"""Subclasses of SB3's off-policy algorithms, which give the same run with the kernels."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import stable_baselines3
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from stepwell._training import kernels
from stepwell._training.algorithm import Fused
from stepwell._training.dynamo import without_dynamo
from stepwell._training.known import UnknownError, changed_method, is_unchanged
from stepwell._training.off_policy import replay, rollout, updates
from stepwell._training.off_policy.policies import DqnPolicy, FusedPolicy, SacPolicy, Td3Policy
from stepwell._training.optimizer import require_known
from stepwell._training.tensors import Arrays, Parameters
from stepwell._training.vec_envs import is_in_workers, layers_of

_IN_A_STEP = "_on_step", "_sample_action", "_update_info_buffer", "dump_logs"

Optimizers = dict[str, tuple[Any, Arrays, Parameters]]
"""The arguments of a `FusedOptimizer` for each of a model's optimisers, by name."""


class OffPolicy(Fused, OffPolicyAlgorithm):
    """A mixin that fuses the rollouts and updates of one of SB3's off-policy algorithms."""

    @property
    def rollout_route(self) -> str:
        """Always `"lock step"`, since the policy changes every few steps."""
        return "lock step"

    def collect_rollouts(
        self,
        env: Any,
        callback: Any,
        train_freq: Any,
        replay_buffer: Any,
        action_noise: Any = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """Take steps and store them as SB3 does. A made-up row of a lost episode is left out."""
        arguments = {
            "callback": callback,
            "train_freq": train_freq,
            "replay_buffer": replay_buffer,
            "action_noise": action_noise,
            "learning_starts": learning_starts,
            "log_interval": log_interval,
        }
        routes, inherited = self._routes, super().collect_rollouts
        if not _is_possible(env, train_freq):  # For that, SB3 has errors.
            return inherited(env, **arguments)
        layers = layers_of(env)
        try:
            policy = routes.for_rollout(self, inherited)
        except UnknownError as error:
            routes.note("Rollouts", "lock step", str(error), is_slow=True)
            return inherited(env, **arguments)
        routes.note("Rollouts", "lock step", "the policy changes every few steps")
        if is_in_workers(layers[0]):
            kernels.rest_threads()
        policy.weights.set_training(False)
        return rollout.collect({"self": self, "env": env, **arguments}, layers)

    def _learning(self, callback: Any) -> AbstractContextManager[None]:
        """Skip some checks at each step, unless a callback, a subclass or a patch runs there."""
        kind = type(self)
        is_patched = any(callable(it) and hasattr(kind, name) for name, it in vars(self).items())
        is_plain = self.__class__ in self._classes and not is_patched
        if callback is None and is_plain and not changed_method(self, self._classes[1], _IN_A_STEP):
            return self._routes.unobserved()
        return nullcontext()

    def _store_transition(
        self,
        replay_buffer: Any,
        buffer_action: Any,
        new_obs: Any,
        reward: Any,
        dones: Any,
        infos: Any,
    ) -> None:
        if lost := [row for row, info in enumerate(infos) if info.get("episode_lost")]:
            replay_buffer = replay.WithoutLostRows(replay_buffer, lost)
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)

    def _may_write_buffer(self, buffer: Any) -> bool:
        """Return whether writing to the buffer's arrays does what `_store_transition` would."""
        return (
            getattr(self._store_transition, "__func__", None) is OffPolicy._store_transition
            and is_unchanged(super()._store_transition, OffPolicyAlgorithm._store_transition)
            and replay.is_plain(buffer, ("add",))
        )

    def _reset_sde_noise(self, rows: int) -> None:
        policy = self._routes.policy_for_a_step(self.policy)
        is_fused = policy and self.actor is policy.parts["actor"] and self.actor.use_sde
        (policy.actor if is_fused else self.actor).reset_noise(rows)  # type: ignore[operator]

    def _train_fused(
        self, train: Callable[[updates.Update, int], None], steps: int, size: int
    ) -> None:
        """Update with this `train` if the policy and optimisers are known, or else with SB3's."""
        routes = self._routes
        try:
            if not (steps >= 1 and size >= 1):
                raise UnknownError("the update is empty")
            policy = self._policy_to_update()
            each = self._optimizers_to_fuse(policy)
            stepped = {
                name: routes.optimizer(name, *it)
                for name, it in each.items()
                if self._is_stepped(name, steps)
            }
        except UnknownError as error:
            routes.note("Updates", "torch", str(error), is_slow=True)
            routes.show_gradients()
            with without_dynamo(self):
                super().train(gradient_steps=steps, batch_size=size)
            return
        routes.note("Updates", "fused", "the policy and its optimisers are known")
        policy.weights.set_training(True)
        self._update_learning_rate([it[0] for it in each.values()])
        with updates.Update(self, policy, stepped, size, self._max_norm()) as update:
            train(update, steps)

    def _policy_to_update(self) -> Any:
        policy: FusedPolicy = self._routes.for_update(self, super().train)
        policy.require_parts_of(self)
        return policy

    def _require_fused_update(self) -> None:
        for optimizer, _, parameters in self._optimizers_to_fuse(self._policy_to_update()).values():
            require_known(optimizer, parameters)

    def _optimizers_to_fuse(self, policy: Any) -> Optimizers:
        return {
            name: (policy.parts[name].optimizer, policy.weights, policy.parameters[name])
            for name in ("actor", "critic")
        }

    def _is_stepped(self, optimizer: str, steps: int) -> bool:
        return True

    def _max_norm(self) -> float | None:
        return None


def _is_possible(env: Any, train_freq: Any) -> bool:
    if VecEnv not in type(env).__mro__ or not train_freq.frequency > 0:
        return False
    if train_freq.unit is TrainFrequencyUnit.EPISODE:
        return bool(env.num_envs == 1)
    return train_freq.unit is TrainFrequencyUnit.STEP


class SAC(OffPolicy, stable_baselines3.SAC, replaces=stable_baselines3.SAC):
    """A faster version of SB3's SAC, with the same results up to rounding.

        from stepwell.sb3 import SAC

        SAC("MlpPolicy", "Pendulum-v1", seed=0).learn(10_000)

    Its arguments, attributes, logs and files are SB3's, and with a seed so are its random numbers.
    Whatever it does not know, such as a CNN, takes SB3's own code: see `update_route`.
    """

    __module__ = "stepwell.sb3"
    _fused_policy = SacPolicy

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Update the policy from the replay buffer, as SB3 does."""
        self._train_fused(updates.train_sac, gradient_steps, batch_size)

    def _learns_entropy_coefficient(self) -> bool:
        return self.ent_coef_optimizer is not None and self.log_ent_coef is not None

    def _optimizers_to_fuse(self, policy: Any) -> Optimizers:
        if bool(self.use_sde) != bool(self.actor.use_sde):
            raise UnknownError("only one of the model and its actor uses gSDE")
        each = super()._optimizers_to_fuse(policy)
        if self._learns_entropy_coefficient():
            holder, parameters = policy.entropy(self.log_ent_coef)
            each["entropy"] = self.ent_coef_optimizer, holder, parameters
        return each


class TD3(OffPolicy, stable_baselines3.TD3, replaces=stable_baselines3.TD3):
    """A faster version of SB3's TD3, with the same results up to rounding. See `SAC`."""

    __module__ = "stepwell.sb3"
    _fused_policy = Td3Policy

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Update the policy from the replay buffer, as SB3 does."""
        self._train_fused(updates.train_td3, gradient_steps, batch_size)

    def _is_stepped(self, optimizer: str, steps: int) -> bool:
        counts = range(self._n_updates + 1, self._n_updates + 1 + steps)
        return optimizer != "actor" or any(it % self.policy_delay == 0 for it in counts)


class DDPG(TD3, stable_baselines3.DDPG, replaces=stable_baselines3.DDPG):
    """A faster version of SB3's DDPG, with the same results up to rounding. See `SAC`."""

    __module__ = "stepwell.sb3"


class DQN(OffPolicy, stable_baselines3.DQN, replaces=stable_baselines3.DQN):
    """A faster version of SB3's DQN, with the same results up to rounding. See `SAC`."""

    __module__ = "stepwell.sb3"
    _fused_policy = DqnPolicy

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Update the policy from the replay buffer, as SB3 does."""
        self._train_fused(updates.train_dqn, gradient_steps, batch_size)

    def _fused_actions(self, observation: Any, deterministic: bool, *masks: Any) -> Any:
        policy = self._policy_to_predict()
        if not (batched := policy and policy.features.batched(observation)):
            return None
        obs, is_batch = batched
        if not deterministic and np.random.rand() < self.exploration_rate:
            rows = len(next(iter(obs.values())) if isinstance(obs, dict) else obs)
            actions = np.array([self.action_space.sample() for _ in range(rows)])
            return actions if is_batch else actions.squeeze(0)
        actions = policy.act(obs, is_batch, deterministic)
        return self.policy.predict(observation)[0] if actions is None else actions

    def _optimizers_to_fuse(self, policy: Any) -> Optimizers:
        if any([it[0].grad is not None for it in policy.parameters["q_net_target"]]):
            raise UnknownError("the target network has gradients, which count in their norm")
        return {"q_net": (self.policy.optimizer, policy.weights, policy.parameters["q_net"])}

    def _max_norm(self) -> float | None:
        return float(self.max_grad_norm)
