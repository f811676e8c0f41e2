"""The updates of SAC, TD3 and DQN: what SB3's `train` does, with the kernels for autograd."""

import math
from typing import Any, Self

import numpy as np
import torch
from stable_baselines3.common.utils import obs_as_tensor

from stepwell._training import kernels, noise
from stepwell._training.kernels.network import Floats
from stepwell._training.off_policy import replay
from stepwell._training.off_policy.policies import FusedPolicy
from stepwell._training.optimizer import FusedOptimizer


class Update:
    """Samples minibatches and steps optimisers. Even at Ctrl-C, the model can then be saved.

    Attributes:
        batch: The latest minibatch.
    """

    batch: replay.Transitions

    def __init__(
        self,
        model: Any,
        policy: FusedPolicy,
        optimizers: dict[str, FusedOptimizer],
        size: int,
        max_norm: float | None,
    ) -> None:
        self.model, self.threads, self._size = model, policy.threads(size), size
        self.policy: Any = policy
        self._optimizers = optimizers
        self._rates = {name: it.begin(max_norm) for name, it in optimizers.items()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.policy.write()
        unshown = self.model._routes.unshown
        for name, optimizer in self._optimizers.items():
            optimizer.end()
            if unshown is None:
                optimizer.show_gradients()
            else:
                unshown[name] = optimizer

    def sample(self) -> tuple[Floats, Floats]:
        """Draw the next minibatch, and return the networks' inputs for its two observations."""
        model, features = self.model, self.policy.features
        normalizer, gamma = model._vec_normalize_env, float(model.gamma)
        self.batch = batch = replay.sample(model.replay_buffer, self._size, normalizer, gamma)
        return features(batch.obs), features(batch.next_obs)

    def checked(self, loss: Any) -> float:
        """Return a loss. If that is not finite, first let torch refuse what it would have."""
        if not math.isfinite(loss):
            module = self.policy.module
            self.policy.write()
            with torch.no_grad():
                for obs in self.batch.obs, self.batch.next_obs:
                    module._predict(obs_as_tensor(obs, module.device), deterministic=True)
        return float(loss)

    def descend(self, name: str, threads: int | None = None) -> None:
        kernels.descend(self._optimizers[name].trained, self._rates[name], threads or self.threads)

    def blend(self, name: str) -> None:
        kernels.blend(self.policy.pairs[name], float(self.model.tau), self.threads)

    def record(self, name: str, each: list[float]) -> None:
        if each:
            self.model.logger.record(f"train/{name}", np.float64(sum(each) / len(each)))

    def record_count(self) -> None:
        self.model.logger.record("train/n_updates", self.model._n_updates, exclude="tensorboard")


def train_dqn(update: Update, steps: int) -> None:
    """Do as `DQN.train` (Mnih et al., 2015), whose loss is Huber's."""
    policy, threads, losses = update.policy, update.threads, []
    for _ in range(steps):
        inputs, next_inputs = update.sample()
        (next_values,) = policy.q_net_target.forward(next_inputs, threads)
        (values,) = policy.q_net.forward(inputs, threads)
        _, actions, _, rewards, discounts = update.batch
        actions = np.ascontiguousarray(actions, np.int64)
        try:
            of_values, loss = kernels.q_loss(values, actions, next_values, rewards, discounts)
        except ValueError:  # For an action that is out of range, torch has an error.
            torch.tensor(values).gather(1, torch.tensor(actions))
            raise
        losses.append(update.checked(loss))
        policy.q_net.backward([of_values], threads)
        update.descend("q_net")
    update.model._n_updates += steps
    update.record_count()
    update.record("loss", losses)


def train_td3(update: Update, steps: int) -> None:
    """Do as `TD3.train` (Fujimoto et al., 2018)."""
    model, policy, threads = update.model, update.policy, update.threads
    actor_losses, critic_losses, limit = [], [], float(model.target_noise_clip)
    for _ in range(steps):
        model._n_updates += 1
        inputs, next_inputs = update.sample()
        (next_actions,) = policy.actor_target.forward(next_inputs, threads)
        drawn = noise.normal(next_actions.shape, model.target_policy_noise)
        next_actions += np.minimum(np.maximum(drawn, -limit), limit)
        next_actions = np.minimum(np.maximum(next_actions, -1), 1)
        loss = _train_critics(update, inputs, kernels.joined(next_inputs, next_actions), None, 1.0)
        critic_losses.append(loss)

        if model._n_updates % model.policy_delay == 0:
            (actions,) = policy.actor.forward(inputs, threads)
            of_actions, loss = _actor_loss(update, inputs, actions)
            actor_losses.append(loss)
            policy.actor.backward([of_actions], threads)
            update.descend("actor")
            update.blend("critic")
            update.blend("actor")
    update.record_count()
    update.record("actor_loss", actor_losses)
    update.record("critic_loss", critic_losses)


def train_sac(update: Update, steps: int) -> None:
    """Do as `SAC.train` (Haarnoja et al., 2018)."""
    model, policy, threads = update.model, update.policy, update.threads
    actor, learns_coefficient = policy.actor, model._learns_entropy_coefficient()
    if learns_coefficient:
        _, [(_, log_coefficient, of_log_coefficient)] = policy.entropy(model.log_ent_coef)
    else:
        coefficient = model.ent_coef_tensor.item()
    coefficients, actor_losses, critic_losses, coefficient_losses = [], [], [], []
    for step in range(steps):
        inputs, next_inputs = update.sample()
        actor.begin_step()
        actions, log_probs = actor.sample(inputs, threads, learns=True)
        mean_log_prob = update.checked(np.add.reduce(log_probs)) / (rows := len(inputs))
        if learns_coefficient:
            coefficient = np.exp(log_coefficient).item()
            of_log_coefficient[0] = gradient = -(mean_log_prob + model.target_entropy)
            coefficient_losses.append(gradient * log_coefficient.item())
            update.descend("entropy", threads=1)
        coefficients.append(coefficient)

        next_actions, next_log_probs = actor.sample(next_inputs, threads, learns=False)
        next_joined = kernels.joined(next_inputs, next_actions)
        loss = _train_critics(update, inputs, next_joined, coefficient * next_log_probs, 0.5)
        critic_losses.append(loss)

        of_actions, loss = _actor_loss(update, inputs, actions)
        actor_losses.append(coefficient * mean_log_prob + loss)
        actor.backward(of_actions, coefficient / rows, threads)
        update.descend("actor")
        if step % model.target_update_interval == 0:
            update.blend("critic")
    model._n_updates += steps
    update.record_count()
    update.record("ent_coef", coefficients)
    update.record("actor_loss", actor_losses)
    update.record("critic_loss", critic_losses)
    update.record("ent_coef_loss", coefficient_losses)


def _train_critics(
    update: Update, inputs: Floats, next_joined: Floats, penalties: Floats | None, weight: float
) -> float:
    """Take a step on `kernels.critic_loss`, and return it. `next_joined` has the next actions."""
    policy, threads = update.policy, update.threads
    _, actions, _, rewards, discounts = update.batch
    next_values = policy.critic_target.forward(next_joined, threads)
    values = policy.critic.forward(kernels.joined(inputs, actions), threads)
    of_values, loss = kernels.critic_loss(
        values, next_values, penalties, rewards, discounts, weight
    )
    update.checked(loss)
    policy.critic.backward(of_values, threads)
    update.descend("critic")
    return loss


def _actor_loss(update: Update, inputs: Floats, actions: Floats) -> tuple[Floats, float]:
    """Return the gradients of the actions under `kernels.actor_loss`, and that loss."""
    critics, threads = update.policy.critic_of_actor, update.threads
    of_values, loss = kernels.actor_loss(critics.forward(kernels.joined(inputs, actions), threads))
    return critics.backward(of_values, threads, actions.shape[1]), loss
