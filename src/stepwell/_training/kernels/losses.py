"""Advantages, and the losses of PPO and A2C with their gradients.

`targets` is `[rows, 4]`: the value and the log-probability at the time of acting, the advantage and
the return.
"""

from typing import Any

import numpy as np

from stepwell._training.kernels.network import Floats


def advantages(
    rewards: Floats,
    values: Floats,
    starts: Floats,
    last_values: Floats,
    last_dones: Floats,
    gamma: float,
    gae_lambda: float,
    /,
) -> Any:
    """Return generalised advantage estimates (Schulman et al., 2016), as `[steps, envs]`.

    The first three arguments have that shape. The next two are from after the last step.
    """
    goes_on = 1 - np.concatenate([starts[1:], last_dones.reshape(1, -1)])
    next_values = np.concatenate([values[1:], last_values.reshape(1, -1)])
    estimates = rewards + gamma * next_values * goes_on - values
    decays = gamma * gae_lambda * goes_on
    for step in reversed(range(len(rewards) - 1)):
        estimates[step] += decays[step] * estimates[step + 1]
    return estimates


def policy_loss(
    log_probs: Floats,
    entropies: Floats,
    targets: Floats,
    normalizes: bool,
    clip_range: float | None,
    /,
) -> tuple[Any, float, float, float, float]:
    """Return the gradients of `log_probs` under the policy's loss, and four means for the log.

    The loss is PPO's clipped one (Schulman et al., 2017), or without a `clip_range` A2C's. The
    means are that loss, the negative entropy, the clipped fraction and the estimated KL divergence.
    """
    advantage, rows = targets[:, 2], len(targets)
    if normalizes:
        advantage = advantage - advantage.sum() / np.float32(rows)
        variance = advantage.dot(advantage) / np.float32(rows - 1)
        advantage /= np.sqrt(variance) + np.float32(1e-8)
    entropy_loss = -float(entropies.sum()) / rows
    if clip_range is None:
        return advantage / -rows, -float(advantage.dot(log_probs)) / rows, entropy_loss, 0.0, 0.0
    log_ratio = log_probs - targets[:, 1]
    ratio = np.exp(log_ratio)
    plain = advantage * ratio
    limited = advantage * np.minimum(np.maximum(ratio, 1 - clip_range), 1 + clip_range)
    is_limited, change = limited < plain, ratio - 1
    return (
        np.where(is_limited, 0, advantage / -rows) * ratio,
        -float(np.where(is_limited, limited, plain).sum()) / rows,
        entropy_loss,
        int(np.count_nonzero(np.abs(change) > clip_range)) / rows,
        float((change - log_ratio).sum()) / rows,
    )


def value_loss(
    values: Floats, targets: Floats, clip_range: float | None, weight: float, /
) -> tuple[Any, float]:
    """Return the gradients of `values` `[rows, 1]` under `weight` times the loss, and the loss.

    That is the mean squared error of the values, once their change is limited to `clip_range`.
    """
    if clip_range is not None:
        change = values - targets[:, :1]
        values = targets[:, :1] + np.minimum(np.maximum(change, -clip_range), clip_range)
    errors = values - targets[:, 3:]
    gradients = 2 * weight / len(values) * errors
    if clip_range is not None:
        gradients = np.where(np.abs(change) <= clip_range, gradients, 0)
    return gradients, float(np.vdot(errors, errors)) / len(values)
