"""`envs.envs[i]` reaches an environment in a worker as if it were in the caller."""

import copy
import gc
import json
import pickle
from collections import deque
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

import stepwell
from stepwell._adapters import remote_objects
from tests.support.compare import assert_identical
from tests.support.envs import Counter, noop


class Arena(Counter):
    def __init__(self):
        super().__init__()
        self.opponents, self.seen, self.level = ["random"], {1}, 0
        self.params = {"wind": [1, 2], "gravity": 9.8}
        self.mass, self.recent = np.ones(3), deque([1, 2], maxlen=2)
        self.tasks = [SimpleNamespace(goal=np.zeros(2), name=name) for name in "ab"]
        self.task = self.tasks[0]

    def get_params(self):
        return self.params

    def set_task(self, task):
        self.task = task

    def set_level(self, level):
        self.level = level

    def everything(self):
        return self.opponents, self.seen, self.params, self.mass, list(self.recent), self.level


class Shadow(gym.Wrapper):
    level = "the wrapper's"


def arena():
    return Shadow(Arena())


def use(envs):
    """Does what callbacks do, and returns what it has seen."""
    envs.reset(seed=0)
    env = envs.envs[1].unwrapped
    env.level, env.brand_new = 2, 5
    env.opponents.append("self")
    env.opponents += ["best"]
    env.seen.add(2)
    env.params["wind"][0] = 7
    env.params.setdefault("extra", []).append(1)
    env.get_params()["gravity"] = 1.6
    envs.envs[1].get_wrapper_attr("params")["friction"] = 0.5
    env.mass[1] *= 3
    env.mass += 1
    env.recent.append(3)
    env.set_task(env.tasks[1])
    env.task.goal[0] = 4
    env.task.name = "renamed"
    env.action_space.seed(0)
    held, task, tasks = env.opponents, env.task, [env.task]
    envs.step(noop(2))
    env.task = env.tasks[0]
    return [
        (
            held.pop(0),
            list(held),
            task.name,
            tasks[0].name,
            env.task.name,
            env.tasks[1].goal.tolist(),
        ),
        [int(env.action_space.sample()) for _ in range(8)],
        (env.t, env.brand_new, envs.envs[1].level, json.dumps(env.params), len(env.recent)),
        (isinstance(env, Arena), isinstance(envs.envs[1], Shadow), isinstance(env, Shadow)),
        (
            env.mass.mean(),
            env.mass * 2,
            np.array(env.recent),
            env.action_space == Arena().action_space,
        ),
        (hasattr(env, "nothing"), env.reset(seed=3), env.step(0), env.render()),
        pickle.loads(pickle.dumps((env.mass, env.params, vars(copy.deepcopy(env.task))))),
        repr(envs.call("everything")),
    ]


def test_reading_setting_calling_and_changing_in_place_are_as_in_the_caller(transport):
    with (
        stepwell.AsyncVectorEnv([arena] * 2, **transport) as envs,
        closing(gym.vector.SyncVectorEnv([arena] * 2)) as peer,
    ):
        assert_identical(use(envs), use(peer))


def test_a_change_that_cannot_reach_the_worker_is_refused():
    with stepwell.AsyncVectorEnv([arena]) as envs:
        with pytest.raises(ValueError, match="read-only"):
            envs.envs[0].unwrapped.mass[:2][0] = 5
        with pytest.raises(TypeError, match="wrap it in its factory"):
            envs.envs[0] = arena()
        own = envs.envs[0].unwrapped.mass.copy()
        own[0] = 5
        assert (own.tolist(), envs.get_attr("mass")[0].tolist()) == ([5, 1, 1], [1, 1, 1])


def test_a_rebuilt_instance_has_what_was_assigned_and_nothing_is_changed_in_place():
    with stepwell.AsyncVectorEnv([arena], on_failure="replay") as envs:
        envs.reset(seed=0)
        env = envs.envs[0].unwrapped
        task, params = env.task, copy.deepcopy(env.params)
        params["gravity"] = 1.6
        env.params = params
        env.set_level(3)
        for change in (partial(env.opponents.append, 1), partial(setattr, task, "name", "c")):
            with pytest.raises(TypeError, match="assign that"):
                change()
        with pytest.raises(ValueError, match="bypass the pool"):
            env.step(0)
        envs.pool.rebuild()
        envs.reset()
        assert (env.params["gravity"], env.level, env.opponents) == (1.6, 3, ["random"])
        with pytest.raises(ReferenceError, match="read it again"):
            _ = task.name


def test_the_worker_lets_go_of_what_the_caller_has_dropped():
    with stepwell.AsyncVectorEnv([arena]) as envs:
        env, count = envs.envs[0], partial(envs.pool.map, lambda _: len(remote_objects._kept))
        (before,), held = count(), env.task
        for _ in range(50):
            assert env.params["wind"] == [1, 2]
        gc.collect()
        assert held.name == "a"
        assert count()[0] <= before + 2


@pytest.mark.needs(package="mujoco")
def test_a_mujoco_model_can_be_changed():
    def fall(make_vec):
        with closing(make_vec("Hopper-v5", 2)) as envs:
            envs.reset(seed=0)
            env = envs.envs[1].unwrapped
            env.model.opt.gravity[2] = -1.6
            env.model.body("torso").mass[0] *= 2
            env.model.opt.timestep = 0.001
            data = env.data
            return [envs.step(np.zeros((2, 3)))[0] for _ in range(5)], data.qpos.tolist()

    assert_identical(fall(stepwell.make_vec), fall(gym.make_vec))
