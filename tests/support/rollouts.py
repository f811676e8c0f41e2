"""Takes a rollout's steps with `step`, and demands that a real rollout has the same results."""

import numpy as np
from gymnasium.vector import AutoresetMode

from stepwell import PolicyOutput
from tests.support.compare import assert_identical
from tests.support.runs import results

AUTOMATIC = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP


def recurrent(obs, env_ids, episode_start, inputs, state):
    """A policy for Counters, whose actions depend on every one of its arguments."""
    state = np.where(episode_start, env_ids, state + 1)
    actions = ((obs[:, 0] * 1000).astype(int) + state + inputs) % 5
    return PolicyOutput(actions, {"seen": obs, "start": episode_start}, state)


class ByHand:
    """Runs `recurrent` on a pool with `step`. It works out the starts of episodes by itself."""

    def __init__(self, pool, seed=0):
        self.pool = pool
        self.obs = pool.reset(seed=seed).obs
        self.starts, self.state = np.ones(pool.num_envs, bool), np.zeros(pool.num_envs, int)
        self._ended = np.zeros(pool.num_envs, bool)

    def collect(self, inputs, env_ids=None):
        ids, steps = self.pool.env_ids if env_ids is None else np.array(env_ids), []
        for own in inputs:
            obs, starts = self.obs[ids], self.starts[ids]
            output = recurrent(obs, ids, starts, own, self.state[ids])
            batch = self.pool.step(output.actions, env_ids)
            steps.append((obs, starts, output.actions, batch))
            same_step = self.pool.autoreset_mode is AutoresetMode.SAME_STEP
            self.starts[ids] = batch.ended if same_step else self._ended[ids]
            self.obs[ids], self.state[ids], self._ended[ids] = batch.obs, output.state, batch.ended
        return steps, self.state[ids]


def noise(steps, count, seed=0):
    return np.random.default_rng(seed).integers(5, size=(steps, count))


def assert_same_rollout(rollout, by_hand):
    steps, state = by_hand
    obs, starts, actions, batches = zip(*steps, strict=True)
    assert_identical(rollout.obs, np.array(obs), "obs")
    assert_identical(rollout.episode_start, np.array(starts), "episode_start")
    assert_identical(rollout.actions, np.array(actions), "actions")
    assert_identical(rollout.record, {"seen": np.array(obs), "start": np.array(starts)}, "record")
    assert_identical(rollout.state, state, "state")
    assert_same_batches(rollout, batches)


def assert_same_batches(rollout, batches):
    """Compares all that a rollout of single agents shares with the batches of its steps."""
    assert len(rollout) == len(batches)
    for name in ("rewards", "terminated", "truncated", "valid", "ended"):
        expected = np.array([getattr(batch, name) for batch in batches])
        assert_identical(getattr(rollout, name), expected, name)
    for step, (actual, expected) in enumerate(zip(rollout, batches, strict=True)):
        assert_identical(actual.env_ids, expected.env_ids)
        assert_identical(_comparable(actual), _comparable(expected), f"step {step}")


def _comparable(batch):
    """A batch's results, less the clock's readings and the process ids in causes of failures."""
    for info in batch.info_list:
        if "env_failure" in info:
            info["env_failure"] = info["env_failure"].partition(":")[0]
    has_varying = any(info.keys() & {"episode", "env_failure"} for info in batch.info_list)
    return results(batch), None if has_varying else batch.infos
