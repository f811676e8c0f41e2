"""Plain loops over an environment. Each is run in a fresh process, on an instance built there."""

import pickle
import random
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv

import stepwell
from stepwell._bench import Workload
from stepwell._bench.workload import AsOne
from stepwell._check.difference import differences
from stepwell._schema.snapshot import snapshot
from stepwell._schema.tree import Tree

SEED = 0

Record = dict[str, Any]
"""The results of one reset or step, by name."""


@dataclass
class Solo:
    """What one instance did, with a process to itself."""

    records: list[Record] = field(default_factory=list)
    outside: str | None = None
    reused: str | None = None
    global_generator: str | None = None


def alone(workload: Workload, steps: int, env: Any) -> Solo:
    solo, before = Solo(), _global_states()
    kept: Record = {}
    for number, record in enumerate(_trajectory(workload, steps, env, 0)):
        if number and not solo.reused:
            changed = next(differences(solo.records[-1], kept), None)
            solo.reused = changed and f"{changed.where} changed during the following call"
        solo.outside = solo.outside or _outside(workload, record["obs"], number)
        solo.records.append(snapshot(record))
        kept = record
    after = _global_states()
    solo.global_generator = next((name for name in after if after[name] != before[name]), None)
    return solo


def in_company(workload: Workload, steps: int, env: Any) -> list[Record]:
    """The same as `alone`, but a second instance makes a call after each of this one's."""
    with closing(workload.make_env()) as other:
        others, records = _trajectory(workload, 2 * steps + 1, other, 1), []
        for record in _trajectory(workload, steps, env, 0):
            records.append(snapshot(record))
            next(others)
    return records


def reference(workload: Workload, steps: int, _: Any) -> list[Record]:
    """Gymnasium's loop. It has none for several agents, so those get Stepwell's, in one process."""
    if workload.multi_agent:
        return through_stepwell(workload, steps, workers=0)
    env_fns = [lambda: _RewardInInfo(workload.make_env())] * workload.num_envs
    with closing(SyncVectorEnv(env_fns if workload.vector_rewards else workload.env_fns)) as envs:
        records = _vector_run(envs, workload, steps)
    for record in records[1:] if workload.vector_rewards else ():
        record["info"].pop("_vector_reward", None)
        record["reward"] = record["info"].pop("vector_reward", 0 * records[1]["reward"])
    return records


def through_stepwell(
    workload: Workload, steps: int, reset_every: int | None = None, **options: Any
) -> list[Record]:
    adapter = stepwell.MultiAgentVectorEnv if workload.multi_agent else stepwell.AsyncVectorEnv
    with adapter(workload.env_fns, vector_rewards=workload.vector_rewards, **options) as envs:
        return _vector_run(envs, workload, steps, reset_every)


class _RewardInInfo(gymnasium.Wrapper[Any, Any, Any, Any]):
    """`SyncVectorEnv` has room for scalar rewards only."""

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        vector = np.asarray(reward, self.get_wrapper_attr("reward_space").dtype)
        return obs, 0.0, terminated, truncated, {**info, "vector_reward": vector}


def _vector_run(
    envs: Any, workload: Workload, steps: int, reset_every: int | None = None
) -> list[Record]:
    records = [snapshot(_named(envs.reset(seed=SEED)))]
    for number in range(1, steps + 1):
        actions = workload.action_batches[number % len(workload.action_batches)]
        due = reset_every and number % reset_every == 0
        records.append(snapshot(_named(envs.reset() if due else envs.step(actions))))
    return records


def _trajectory(workload: Workload, steps: int, env: Any, row: int) -> Iterator[Record]:
    env, batches = AsOne(env) if workload.multi_agent else env, workload.action_lists()
    yield _named(env.reset(seed=SEED + row))
    for number in range(steps):
        record = _named(env.step(snapshot(batches[number % len(batches)][row])))
        yield record
        if record["terminated"] or record["truncated"]:
            yield _named(env.reset())


def _named(results: tuple[Any, ...]) -> Record:
    names = (
        ["obs", "info"]
        if len(results) == 2
        else ["obs", "reward", "terminated", "truncated", "info"]
    )
    return dict(zip(names, results, strict=True))


def _outside(workload: Workload, obs: Any, number: int) -> str | None:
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
