"""The updates of PPO and A2C: what SB3's `train` does, with the kernels in place of autograd."""

import math
import sys
from collections.abc import Iterator
from operator import methodcaller
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.utils import obs_as_tensor

from stepwell._training import kernels
from stepwell._training.features import map_arrays
from stepwell._training.on_policy.policy import FusedPolicy
from stepwell._training.optimizer import FusedOptimizer

_COLUMNS = "values", "log_probs", "advantages", "returns"
_LEAST_BYTES_IN_PLACE, _SLICES = 4 << 20, 16


class Losses(NamedTuple):
    """The means over one minibatch."""

    total: float
    policy: float
    value: float
    entropy: float
    clip_fraction: float
    divergence: float


class Update:
    """Takes gradient steps on a model's full buffer. Even at Ctrl-C, it can then be saved."""

    def __init__(
        self, model: Any, policy: FusedPolicy, optimizer: FusedOptimizer, size: int | None
    ) -> None:
        """`size` is that of a minibatch, or `None` for the whole buffer."""
        self._model, self._policy, self._optimizer = model, policy, optimizer
        policy.weights.set_training(True)
        model._update_learning_rate(model.policy.optimizer)
        self._rates = optimizer.begin(float(model.max_grad_norm))
        self._buffer = buffer = model.rollout_buffer
        flatten(buffer)
        self._targets = np.concatenate(
            [getattr(buffer, it) for it in _COLUMNS], 1, dtype=np.float32
        )
        self._actions = buffer.actions.astype(policy.distribution.dtype, copy=False)
        self._masks = getattr(buffer, "action_masks", None)
        self._size = len(self._targets) if size is None else min(size, len(self._targets))
        self._memory = kernels.reserve(policy.networks, self._size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        kernels.rest_threads()
        self._policy.weights.write()
        self._optimizer.end()
        self._optimizer.show_gradients()

    def epoch(
        self, least_to_normalize: float, clip: Any = None, clip_values: Any = None
    ) -> Iterator[Losses]:
        """Yield the losses of each minibatch, and take its step when the next is asked for.

        Advantages are normalised in minibatches of at least `least_to_normalize` rows. Without
        `clip`, the policy's loss is A2C's.
        """
        model, policy, trained = self._model, self._policy, self._optimizer.trained
        networks, distribution = policy.networks, policy.distribution
        order = np.random.permutation(len(self._targets))
        all_targets, all_actions = self._targets.take(order, 0), self._actions.take(order, 0)
        size, memory, threads = self._size, self._memory, policy.threads(self._size)
        entropy_weight, value_weight = float(model.ent_coef), float(model.vf_coef)
        for start in range(0, len(order), size):
            some = slice(start, start + size)
            rows, targets, actions = order[some], all_targets[some], all_actions[some]
            obs = map_arrays(methodcaller("take", rows, 0), self._buffer.observations)
            inputs = policy.features(obs)
            masks = None if self._masks is None else self._masks.take(rows, 0) != 0

            outputs, values = kernels.forward(networks, inputs, memory, threads)
            hidden = policy.hidden(inputs, threads)
            log_probs, entropies, kept = distribution.evaluate(outputs, actions, masks, hidden)
            of_log_probs, policy_loss, entropy_loss, *means = kernels.policy_loss(
                log_probs, entropies, targets, len(rows) >= least_to_normalize, clip
            )
            of_values, value_loss = kernels.value_loss(values, targets, clip_values, value_weight)
            total = policy_loss + entropy_weight * entropy_loss + value_weight * value_loss
            if not math.isfinite(total):
                self._raise_as_sb3_would(obs)
            yield Losses(total, policy_loss, value_loss, entropy_loss, *means)

            of_outputs = distribution.gradients(kept, of_log_probs, -entropy_weight / len(rows))
            kernels.backward(networks, (of_outputs, of_values), memory, threads)
            kernels.descend(trained, self._rates, threads)
            del obs, inputs  # With images they are large, and the next would be made beside them.

    def explained_variance(self) -> float:
        """Return what SB3's function of this name would, which takes a fifth of A2C's update."""
        returns, values = self._buffer.returns, self._buffer.values
        whole, left = _sum_of_squares(returns), _sum_of_squares(returns - values)
        return math.nan if whole == 0 else float(1 - left / whole)

    def record_std(self) -> None:
        if (log_std := getattr(self._policy.distribution, "log_std", None)) is not None:
            self._model.logger.record("train/std", float(np.exp(log_std).sum()) / log_std.size)

    def _raise_as_sb3_would(self, obs: Any) -> None:
        """Have torch make the distribution, which it refuses if a parameter of that is NaN."""
        self._policy.weights.write()
        with torch.no_grad():
            self._policy.module.get_distribution(obs_as_tensor(obs, self._policy.device))


def train_ppo(model: Any, update: Update, least_to_normalize: int) -> None:
    """Do as `PPO.train`. `least_to_normalize` differs between SB3 and sb3-contrib."""
    left = model._current_progress_remaining
    clip = model.clip_range(left)
    clip_values = None if model.clip_range_vf is None else model.clip_range_vf(left)
    least = least_to_normalize if model.normalize_advantage else math.inf
    max_kl = math.inf if model.target_kl is None else 1.5 * model.target_kl
    seen: list[Losses] = []
    for epoch in range(model.n_epochs):
        before_epoch, has_diverged = len(seen), False
        for losses in update.epoch(least, clip, clip_values):
            seen.append(losses)
            if has_diverged := losses.divergence > max_kl:
                break
        model._n_updates += 1
        if has_diverged:
            if model.verbose >= 1:
                reason = f"due to reaching max kl: {losses.divergence:.2f}"
                print(f"Early stopping at step {epoch} {reason}")
            break

    table, record = np.array(seen), model.logger.record
    means, of_last_epoch = Losses(*table.mean(0)), Losses(*table[before_epoch:].mean(0))
    record("train/entropy_loss", means.entropy)
    record("train/policy_gradient_loss", means.policy)
    record("train/value_loss", means.value)
    record("train/approx_kl", np.float32(of_last_epoch.divergence))
    record("train/clip_fraction", means.clip_fraction)
    record("train/loss", seen[-1].total)
    record("train/explained_variance", update.explained_variance())
    update.record_std()
    record("train/n_updates", model._n_updates, exclude="tensorboard")
    record("train/clip_range", clip)
    if clip_values is not None:
        record("train/clip_range_vf", clip_values)


def train_a2c(model: Any, update: Update) -> None:
    """Do as `A2C.train`."""
    (losses,) = update.epoch(1 if model.normalize_advantage else math.inf)
    model._n_updates += 1
    record = model.logger.record
    record("train/n_updates", model._n_updates, exclude="tensorboard")
    record("train/explained_variance", update.explained_variance())
    record("train/entropy_loss", losses.entropy)
    record("train/policy_loss", losses.policy)
    record("train/value_loss", losses.value)
    update.record_std()


def flatten(buffer: Any) -> None:
    """Give a buffer's arrays one axis for steps and environments, as its `get` does."""
    if buffer.generator_ready:
        return
    held, is_stock = vars(buffer), buffer.swap_and_flatten is BaseBuffer.swap_and_flatten
    for name in held.keys() & {"observations", "actions", "action_masks", *_COLUMNS}:
        arrays, keys = (held[name], held[name]) if isinstance(held[name], dict) else (held, [name])
        for key in keys:
            if not (is_stock and _flatten_in_place(arrays, key)):
                arrays[key] = buffer.swap_and_flatten(arrays[key])
    buffer.generator_ready = True


def _flatten_in_place(arrays: dict[str, Any], key: str) -> bool:
    """Flatten a large array that only `arrays` refers to, and return whether this was one.

    SB3's `swap_and_flatten` would hold it twice. This copies a slice of every row at a time.
    """
    if sys.getrefcount(arrays[key]) > 2 or type(array := arrays[key]) is not np.ndarray:
        return False
    is_large = array.nbytes >= _LEAST_BYTES_IN_PLACE and array.ndim > 2 and array.shape[1] > 1
    if not (is_large and array.flags.owndata and array.flags.carray):
        return False
    steps, count, *shape = array.shape
    arrays[key] = array.reshape(steps * count, *shape)
    for part in np.array_split(array.reshape(steps, count, -1), _SLICES, axis=2):
        part[...] = part.swapaxes(0, 1).reshape(part.shape)
    return True


def _sum_of_squares(values: Any) -> Any:
    differences = values - np.add.reduce(values, None) / values.size
    return np.add.reduce(differences * differences, None)
