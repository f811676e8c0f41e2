"""Steps an environment in plain loops that yield as they go, so a failure loses no results."""

import pickle
import random
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv

from stepwell._buffers.copying import copy_value
from stepwell._buffers.tree import Tree
from stepwell._tools.check.difference import differences
from stepwell._tools.workload import RESET_RESULTS, STEP_RESULTS, AsOne, Workload

SEED = 0

Record = dict[str, Any]
"""The results of one reset or step, by name."""


class Call(NamedTuple):
    """One call of an instance that has a process to itself, and what was wrong with it."""

    record: Record
    outside: str | None
    reused: str | None
    global_generator: str | None


def alone(workload: Workload, steps: int) -> Iterator[Call]:
    """Yield each call of one instance that has its process to itself."""
    with closing(workload.make_env()) as env:
        before = _global_states()
        kept: Record = {}
        copy: Record = {}
        for number, record in enumerate(_trajectory(workload, steps, env, 0)):
            changed = next(differences(copy, kept), None)
            kept, copy, after = record, copy_value(record), _global_states()
            yield Call(
                copy,
                _outside(workload, record["obs"], number),
                changed and f"{changed.where} changed during the following call",
                next((name for name in after if after[name] != before[name]), None),
            )


def beside_another(workload: Workload, steps: int) -> Iterator[Record]:
    """Yield the records of `alone`'s run, while a second instance makes a call after each."""
    with closing(workload.make_env()) as env, closing(workload.make_env()) as other:
        others = _trajectory(workload, 2 * steps + 1, other, 1)
        for record in _trajectory(workload, steps, env, 0):
            yield copy_value(record)
            next(others)


def reference(workload: Workload, steps: int) -> Iterator[Record]:
    """Yield the records of `SyncVectorEnv`, or for several agents of Stepwell with `workers=0`."""
    if workload.multi_agent:
        yield from through_stepwell(workload, steps, workers=0)
        return
    env_fns = [lambda: _RewardInInfo(workload.make_env())] * workload.num_envs
    with closing(SyncVectorEnv(env_fns if workload.vector_rewards else workload.env_fns)) as envs:
        zeros = None
        for record in _vector_run(envs, workload, steps):
            if workload.vector_rewards and "reward" in record:
                record["info"].pop("_vector_reward", None)
                record["reward"] = record["info"].pop("vector_reward", zeros)
                zeros = 0 * record["reward"] if zeros is None else zeros
            yield record


def through_stepwell(
    workload: Workload, steps: int, reset_every: int | None = None, **options: Any
) -> Iterator[Record]:
    envs = workload.adapter(workload.env_fns, vector_rewards=workload.vector_rewards, **options)
    with envs.pool:  # A pool's `with` keeps errors in closing from hiding an earlier one.
        yield from _vector_run(envs, workload, steps, reset_every)


class _RewardInInfo(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Moves a vector reward into the info, as `SyncVectorEnv` has room for scalar ones only."""

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        vector = np.asarray(reward, self.get_wrapper_attr("reward_space").dtype)
        return obs, 0.0, terminated, truncated, {**info, "vector_reward": vector}


def _vector_run(
    envs: Any, workload: Workload, steps: int, reset_every: int | None = None
) -> Iterator[Record]:
    yield copy_value(_named(envs.reset(seed=SEED)))
    for number in range(1, steps + 1):
        actions = workload.action_batches[number % len(workload.action_batches)]
        due = reset_every and number % reset_every == 0
        yield copy_value(_named(envs.reset() if due else envs.step(actions)))


def _trajectory(workload: Workload, steps: int, env: Any, row: int) -> Iterator[Record]:
    env, batches = AsOne(env) if workload.multi_agent else env, workload.action_lists()
    yield _named(env.reset(seed=SEED + row))
    for number in range(steps):
        record = _named(env.step(copy_value(batches[number % len(batches)][row])))
        yield record
        if record["terminated"] or record["truncated"]:
            yield _named(env.reset())


def _named(results: tuple[Any, ...]) -> Record:
    names = RESET_RESULTS if len(results) == 2 else STEP_RESULTS
    return dict(zip(names, results, strict=True))


def _outside(workload: Workload, obs: Any, number: int) -> str | None:
    """Return words for the first part of an observation that is outside its space, if any is."""
    for leaf in Tree(workload.observation_space).leaves:
        if workload.multi_agent and leaf.path[0] not in obs:
            continue
        where = f"after {number} calls, {leaf.label('obs')}"
        try:
            value = leaf.pick(obs)
        except (LookupError, TypeError):
            return f"{where} is missing"
        if value in leaf.space:
            continue
        if not isinstance(leaf.space, gymnasium.spaces.Box):
            return f"{where} is {value!r:.60}, which is not in {leaf.space}"
        array, box = np.asarray(value), leaf.space
        if array.shape != box.shape or not np.can_cast(array.dtype, box.dtype):
            return f"{where} is {array.dtype}{list(array.shape)}, not {box.dtype}{list(box.shape)}"
        at = tuple(np.argwhere(~((box.low <= array) & (array <= box.high)))[0].tolist())
        return f"{where}{list(at)} is {array[at]}, outside [{box.low[at]}, {box.high[at]}]"
    return None


def _global_states() -> dict[str, bytes]:
    return {
        "random": pickle.dumps(random.getstate()),
        "numpy.random": pickle.dumps(np.random.get_state()),
    }
