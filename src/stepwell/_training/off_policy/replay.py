"""Writes to SB3's replay buffers and samples from them."""

from collections.abc import Iterable
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer

from stepwell._training import kernels
from stepwell._training.features import map_arrays
from stepwell._training.kernels.network import Floats
from stepwell._training.known import changed_method

_SAMPLING = "sample", "_get_samples", "to_torch"
_AS_ARRAY = methodcaller("numpy", force=True)


class Transitions(NamedTuple):
    """A minibatch. A value's target is `rewards + discounts * next_values`, each of `[rows]`."""

    obs: Any
    actions: Any
    next_obs: Any
    rewards: Floats
    discounts: Floats


def is_plain(buffer: Any, methods: tuple[str, ...]) -> bool:
    """Return whether a buffer is SB3's usual one, with these methods as they were."""
    is_usual = type(buffer) is ReplayBuffer and not buffer.optimize_memory_usage
    return is_usual and not changed_method(buffer, ReplayBuffer, methods)


def sample(buffer: Any, size: int, normalizer: Any, gamma: float) -> Transitions:
    """Draw a minibatch as the buffer's `sample` does. Unless the buffer is plain, call that."""
    if not is_plain(buffer, _SAMPLING):
        data = buffer.sample(size, env=normalizer)
        discounts = gamma if data.discounts is None else _column(data.discounts)
        obs, next_obs = (
            map_arrays(_AS_ARRAY, it) for it in (data.observations, data.next_observations)
        )
        actions, rewards = _AS_ARRAY(data.actions), _column(data.rewards)
        return Transitions(obs, actions, next_obs, rewards, (1 - _column(data.dones)) * discounts)

    places = np.random.randint(0, buffer.buffer_size if buffer.full else buffer.pos, size)
    if buffer.n_envs > 1:  # With one to choose from, NumPy draws no number.
        places = places * buffer.n_envs + np.random.randint(0, buffer.n_envs, size)
    arrays = buffer.observations, buffer.actions, buffer.next_observations
    obs, actions, next_obs, rewards, discounts = kernels.transitions(
        places, *arrays, buffer.rewards, buffer.dones, buffer.timeouts, gamma
    )
    if normalizer is not None:
        obs, next_obs = normalizer.normalize_obs(obs), normalizer.normalize_obs(next_obs)
        rewards = normalizer.normalize_reward(rewards[:, None]).astype(np.float32)[:, 0]
    return Transitions(obs, actions, next_obs, rewards, discounts)


def _column(tensor: Any) -> Any:
    return np.ascontiguousarray(_AS_ARRAY(tensor), np.float32).reshape(-1)


def add(buffer: Any, obs: Any, next_obs: Any, *others: Any) -> None:
    """Store a step as the `add` of a plain buffer does, with its arguments."""
    actions, rewards, dones, infos = others
    at = buffer.pos
    # fmt: off
    kernels.store_step(
        at,
        buffer.observations, obs,
        buffer.next_observations, next_obs,
        buffer.actions, actions,
        buffer.rewards, rewards,
        buffer.dones, dones,
    )
    # fmt: on
    if buffer.handle_timeout_termination:
        buffer.timeouts[at] = [info.get("TimeLimit.truncated", False) for info in infos]
    buffer.pos = (at + 1) % buffer.buffer_size
    buffer.full |= buffer.pos == 0


class WithoutLostRows:
    """Wraps a buffer for one step, and keeps out the made-up rows that end lost episodes.

    A buffer takes a row of every environment at once, so each made-up one is replaced by a second
    copy of a real one. If there is none, nothing is added. In a buffer that reads consecutive rows,
    the copy and the lost episode's last real row each end as at a time limit.
    """

    def __init__(self, buffer: Any, lost: list[int]) -> None:
        self._buffer, self._lost = buffer, lost

    def __getattr__(self, name: str) -> Any:
        return getattr(self._buffer, name)

    def add(self, obs: Any, next_obs: Any, *others: Any) -> None:
        buffer, lost, (*columns, infos) = self._buffer, self._lost, others
        end_episodes(buffer, lost)
        if not (real := [row for row in range(len(infos)) if row not in lost]):
            return
        rows = [real[row % len(real)] if row in lost else row for row in range(len(infos))]
        obs, next_obs, actions, rewards, dones = (
            map_arrays(methodcaller("take", rows, 0), it) for it in (obs, next_obs, *columns)
        )
        infos = [infos[row] for row in rows]
        for row in lost:
            if _reads_consecutive_rows(buffer) and not dones[row]:
                dones[row], infos[row] = True, infos[row] | {"TimeLimit.truncated": True}
        buffer.add(obs, next_obs, actions, rewards, dones, infos)


def end_episodes(buffer: Any, rows: Iterable[int]) -> None:
    """End these environments' episodes as at a time limit, if the buffer reads consecutive rows."""
    if not (_reads_consecutive_rows(buffer) and buffer.size()):
        return
    for row in rows:
        if not buffer.dones[buffer.pos - 1, row]:
            buffer.dones[buffer.pos - 1, row] = True
            buffer.timeouts[buffer.pos - 1, row] = buffer.handle_timeout_termination
            if isinstance(buffer, HerReplayBuffer):
                buffer._compute_episode_length(row)


def _reads_consecutive_rows(buffer: Any) -> bool:
    """Return whether a buffer may take consecutive rows for steps of one episode."""
    return buffer.optimize_memory_usage or type(buffer) not in (ReplayBuffer, DictReplayBuffer)
