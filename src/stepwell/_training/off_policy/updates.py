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
    """Samples minibatches and steps optimisers. The model is whole after each, even at Ctrl-C.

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
        most_norm: float | None,
    ) -> None:
        self.model, self.threads, self._size = model, policy.threads(size), size
        self.policy: Any = policy
        self._optimizers = optimizers
        self._rates = {name: it.begin(most_norm) for name, it in optimizers.items()}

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

    def targets(self, next_values: Floats) -> Any:
        return self.batch.rewards + self.batch.discounts * next_values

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
        actions, rows = update.batch.actions, len(inputs)
        is_taken = actions == np.arange(values.shape[1])
        taken = values[is_taken]
        if len(taken) != rows:  # An action is out of range, which torch refuses.
            taken = torch.tensor(values).gather(1, torch.tensor(actions).long()).numpy()[:, 0]
        errors = taken - update.targets(np.maximum.reduce(next_values, 1))
        slopes = np.minimum(np.maximum(errors, -1), 1)
        losses.append(update.checked(slopes.dot(errors - 0.5 * slopes)) / rows)
        of_values = np.zeros(values.shape, np.float32)
        of_values[is_taken] = slopes / rows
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
        targets = update.targets(_least_next_values(update, next_inputs, next_actions))
        critic_losses.append(_train_critics(update, inputs, targets, 1.0))

        if model._n_updates % model.policy_delay == 0:
            (actions,) = policy.actor.forward(inputs, threads)
            (values,) = policy.critic_of_actor.forward(_joined(inputs, actions), threads)
            actor_losses.append(-float(values.sum()) / len(values))
            of_values = np.full(values.shape, -1 / len(values), np.float32)
            of_actions = policy.critic_of_actor.backward([of_values], threads, actions.shape[1])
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
    actor, critics = policy.actor, policy.critic_of_actor
    learns_coefficient = model._learns_entropy_coefficient()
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
        next_values = _least_next_values(update, next_inputs, next_actions)
        targets = update.targets(next_values - coefficient * next_log_probs)
        critic_losses.append(_train_critics(update, inputs, targets, 0.5))

        values = _stacked(critics.forward(_joined(inputs, actions), threads))
        least = np.minimum.reduce(values)
        actor_losses.append(coefficient * mean_log_prob - float(np.add.reduce(least)) / rows)
        is_least = np.arange(len(values))[:, None] == values.argmin(0)
        of_values = is_least * np.float32(-1 / rows)
        of_actions = critics.backward(of_values[..., None], threads, actions.shape[1])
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


def _least_next_values(update: Update, next_inputs: Floats, next_actions: Floats) -> Any:
    each = update.policy.critic_target.forward(_joined(next_inputs, next_actions), update.threads)
    return np.minimum.reduce(_stacked(each))


def _train_critics(update: Update, inputs: Floats, targets: Floats, weight: float) -> float:
    """Take a step on `weight` times the critics' summed mean squared errors, and return that."""
    critics, threads, scale = update.policy.critic, update.threads, weight / len(inputs)
    errors = _stacked(critics.forward(_joined(inputs, update.batch.actions), threads)) - targets
    loss = update.checked(np.add.reduce(errors * errors, None)) * scale
    critics.backward((2 * scale * errors)[..., None], threads)
    update.descend("critic")
    return loss


def _joined(inputs: Floats, actions: Any) -> Any:
    joined = np.empty((len(inputs), inputs.shape[1] + actions.shape[1]), np.float32)
    return np.concatenate([inputs, actions], 1, out=joined)


def _stacked(each: tuple[Floats, ...]) -> Any:
    """Return the critics' values as `[critics, rows]`."""
    return np.concatenate(each).reshape(len(each), -1)
