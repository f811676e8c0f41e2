"""Runs an algorithm on environments that don't amplify rounding, and compares what it leaves."""

import copy
import random
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import strategies as st

pytest.importorskip("sb3_contrib")

import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common import vec_env
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.monitor import Monitor
from torch import nn

import stepwell.sb3
from tests.support.envs import Counter

STOCK = {"PPO": sb3.PPO, "A2C": sb3.A2C, "MaskablePPO": sb3_contrib.MaskablePPO}
OFF_POLICY = {"SAC": sb3.SAC, "TD3": sb3.TD3, "DDPG": sb3.DDPG, "DQN": sb3.DQN}
BOX, NARROW = spaces.Box(-3, 5, (3,), np.float64), spaces.Box(-0.5, 0.5, (2,))
IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
MIXED = spaces.Dict(a=BOX, b=spaces.Discrete(3), c=spaces.MultiDiscrete([2, 3]))
STEPS = 20
OBSERVATIONS = [
    *(BOX, MIXED, spaces.Discrete(4), spaces.MultiDiscrete([3, 2]), spaces.MultiBinary([2, 2])),
    *(spaces.Box(0, 1, (2, 9)), spaces.Box(0, 255, (5, 4, 1), np.uint8)),
    spaces.Dict(z=spaces.Box(0, 9, (2,), np.int32), y=spaces.Box(-1, 1, (1, 2))),
]
CHOICES = [spaces.Discrete(3), spaces.MultiDiscrete([2, 4, 3]), spaces.MultiBinary(3)]
BOXES = [NARROW, spaces.Box(-1, 2, (2, 3), np.float64), spaces.Box(-2, 2, (17,))]
ACTIVATIONS = [nn.Tanh, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.Sigmoid, nn.SiLU]


def one_of(*values):
    return st.sampled_from(values)


def wrappers_for(space):
    boxes = space.values() if isinstance(space, spaces.Dict) else [space]
    wrappers = [vec_env.VecCheckNan, partial(vec_env.VecNormalize, norm_obs=False, gamma=0.5)]
    if all(isinstance(it, spaces.Box) for it in boxes):
        wrappers += [partial(vec_env.VecFrameStack, n_stack=2)]
        if all(it.dtype != np.uint8 for it in boxes) and all(it.dtype.kind == "f" for it in boxes):
            wrappers[1] = partial(vec_env.VecNormalize, clip_obs=1.5, clip_reward=2.0)
    elif space is MIXED:
        wrappers[1] = partial(vec_env.VecNormalize, norm_obs_keys=["a"], norm_reward=False)
    return wrappers


class Task(Counter):
    """Its observations are random, and its rewards follow from the actions."""

    def action_masks(self):
        space = self.action_space
        count = 2 * space.n if isinstance(space, spaces.MultiBinary) else None
        count = count or (space.n if isinstance(space, spaces.Discrete) else sum(space.nvec))
        return (np.arange(count) + self.t + self.index) % 3 > 0


def observe(env):
    if env.t == 0 and env.seeds[-1] is not None:
        env.observation_space.seed(env.seeds[-1])
    return env.observation_space.sample()


def pay(env):
    return float(np.sum(env.actions[-1])) + env.t / 3


def inform(env):
    return {"is_success": env.episode % 2 == 0, "t": env.t}


def task(index, observation_space, action_space, **hooks):
    """Episodes of 3 steps or more, of which those of even environments are truncated."""
    hooks = {"observe": observe, "pay": pay, "inform": inform} | hooks
    both = {"observation_space": observation_space, "action_space": action_space}
    return Monitor(Task(index, 3 + index, truncate=index % 2 == 0, **both, **hooks))


def tasks(count=2, observation_space=BOX, action_space=NARROW, **hooks):
    return [partial(task, it, observation_space, action_space, **hooks) for it in range(count)]


class Rows(KVWriter):
    def __init__(self):
        self.rows = []

    def write(self, key_values, key_excluded, step=0):
        kept = [key for key in key_values if key not in ("time/fps", "time/time_elapsed")]
        self.rows.append([step, [[key, key_values[key], key_excluded[key]] for key in kept]])


class Acting(BaseCallback):
    """Calls a function at one step, and returns whether that did not return `False`."""

    def __init__(self, step, function):
        super().__init__()
        self.step, self.function = step, function

    def _on_step(self):
        return self.n_calls != self.step or self.function(self) is not False


class Reading(BaseCallback):
    """Keeps all that it is shown, and adds a bonus to the rewards as callbacks may."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def _on_step(self):
        self._keep()
        self.locals["rewards"] += 0.25
        return True

    def _on_rollout_end(self):
        self._keep()
        self.seen.append(copy.copy(getattr(buffer_of(self.model), "returns", None)))

    def _keep(self):
        values = {key: it for key, it in self.locals.items() if not _is_an_object(it)}
        buffer = buffer_of(self.model)
        states = [self.num_timesteps, buffer.pos, buffer.full, self.model.policy.training]
        self.seen.append(copy.deepcopy([sorted(self.locals), states, values]))


def is_off_policy(kind):
    return issubclass(kind, tuple(OFF_POLICY.values()))


def buffer_of(model):
    return model.replay_buffer if is_off_policy(type(model)) else model.rollout_buffer


def _is_an_object(value):
    return hasattr(value, "__dict__") and not isinstance(value, torch.Tensor | dict)


def build(kind, envs=None, **settings):
    envs = envs or vec_env.DummyVecEnv(tasks())
    policy = "MultiInputPolicy" if isinstance(envs.observation_space, spaces.Dict) else "MlpPolicy"
    defaults = {"policy": policy, "seed": 0, "device": "cpu"}
    if is_off_policy(kind):
        defaults |= {"learning_starts": 15, "batch_size": 10, "buffer_size": 200}
        defaults |= {"policy_kwargs": {"net_arch": [9, 7]}}
    else:
        defaults |= {"n_steps": STEPS}
        defaults |= {} if issubclass(kind, sb3.A2C) else {"batch_size": 10, "n_epochs": 2}
    model = kind(env=envs, **defaults | copy.deepcopy(settings))
    model.set_logger(Logger(None, [Rows()]))
    return model


def learn(model, rollouts=3, callback=None, **keywords):
    steps = rollouts * (8 if is_off_policy(type(model)) else model.n_steps) * model.n_envs
    return model.learn(steps, callback, log_interval=1, **keywords)


def outcome(model):
    """Returns all that a run has left, in the model, its environments and the generators."""
    buffer = vars(buffer_of(model))
    # SB3 adds the actor's gradients to the critics' too, and never uses them.
    learners = [it for name, it in model.policy.named_parameters() if "critic." not in name]
    left = {
        "weights": model.get_parameters(),
        "gradients": [it.grad for it in learners],
        "modes": [it.training for it in model.policy.modules()],
        "buffer": {key: it for key, it in buffer.items() if not _is_an_object(it)},
        "log": [model.logger.output_formats[0].rows, list(model.logger.name_to_value.items())],
        "episodes": [list(model.ep_info_buffer), list(model.ep_success_buffer)],
        "monitors": [model.env.get_attr(it) for it in ("episode_returns", "episode_lengths")],
        "place": [model.num_timesteps, model._n_updates, model._last_obs],
        "generators": [torch.get_rng_state(), np.random.get_state(), random.getstate()],
    }
    if is_off_policy(type(model)):
        names = "log_ent_coef", "exploration_rate", "_episode_num", "_last_original_obs"
        left["own"] = [vars(model).get(name) for name in names]
        left["generators"].append(
            model.action_space.np_random.bit_generator.state["state"]["state"] % 2**60
        )
    if normalizer := model.get_vec_normalize_env():
        held = vars(normalizer).get("obs_rms", {})
        statistics = [normalizer.ret_rms, *(held.values() if type(held) is dict else [held])]
        left["normaliser"] = [[it.mean, it.var, it.count] for it in statistics]
        left["originals"] = [normalizer.returns, normalizer.old_obs, sorted(vars(normalizer))]
    return copy.deepcopy(left)


def assert_same_run(name, run):
    """Calls `run` with our class and with the stock one, and returns our model.

    It returns a model, or a model and something else to compare.
    """
    results = []
    for kind in getattr(stepwell.sb3, name), (STOCK | OFF_POLICY)[name]:
        returned = run(kind)
        model, *more = returned if isinstance(returned, tuple) else [returned]
        results.append((model, [outcome(model), *more]))
        model.env.close()
    assert_close(results[0][1], results[1][1])
    return results[0][0]


def assert_close(actual, expected, where="outcome", rtol=1e-3, atol=2e-5):
    assert isinstance(expected, type(actual)), where  # `DummyVecEnv` has ordered dicts.
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected.keys() - {"t"} if "r" in expected else expected:
            assert_close(actual[key], expected[key], f"{where}[{key!r}]", rtol, atol)
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), where
        if actual is not expected and not (len(actual) > 600 and actual == expected):
            for index, pair in enumerate(zip(actual, expected, strict=True)):
                assert_close(*pair, f"{where}[{index}]", rtol, atol)
    elif expected is None or isinstance(expected, str):
        assert actual == expected, where
    else:
        actual, expected = (
            np.asarray(it.detach() if torch.is_tensor(it) else it) for it in (actual, expected)
        )
        if expected.dtype.kind == "f":
            close = {"strict": True, "err_msg": where}
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(actual, expected, 0, atol + rtol * scale, **close)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True, err_msg=where)
