"""The comparison with the reference catches the faults that vector environments tend to have."""

from contextlib import closing

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

import stepwell
from tests.support.envs import staggered
from tests.support.reference import assert_same_run, tour

ENV_FNS = staggered(
    action_space=spaces.Box(-1, 1, (1,)),
    pay=lambda env: float(env.actions[-1][0]) + env.np_random.random(),
    inform=lambda env: {"t": env.t} if env.index % 2 else {},
)


def altering(position, alter):
    """An engine that passes one part of every step's result through `alter`."""

    class Altering(VectorWrapper):
        def step(self, actions):
            result = list(self.env.step(actions))
            result[position] = alter(result[position])
            return tuple(result)

    return Altering


class SharesOneSeed(VectorWrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=[seed] * self.num_envs, options=options)


class IgnoresTheResetMask(VectorWrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed)


class CastsActions(VectorWrapper):
    def step(self, actions):
        return self.env.step(actions.astype(self.action_space.dtype))


class SwapsTheFlags(VectorWrapper):
    def step(self, actions):
        obs, rewards, terminated, truncated, infos = self.env.step(actions)
        return obs, rewards, truncated, terminated, infos


class ReusesItsBuffer(VectorWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.buffer = env.observation_space.sample()

    def step(self, actions):
        self.buffer[:], *rest = self.env.step(actions)
        return self.buffer, *rest


class LosesTheLastObservation(VectorWrapper):
    def step(self, actions):
        obs, *rest, infos = self.env.step(actions)
        for index in np.flatnonzero(infos.get("_final_obs", [])):
            infos["final_obs"][index] = obs[index]
        return obs, *rest, infos


# name: (the fault, what the failure must point to)
FAULTS = {
    "rows reversed": (altering(0, lambda obs: obs[::-1]), r"call 1\[0\]"),
    "float64 observations": (altering(0, lambda obs: obs.astype(float)), "dtype float64"),
    "rewards one bit off": (altering(1, lambda r: np.nextafter(r, 9)), r"call 1\[1\]"),
    "rewards as a column": (altering(1, lambda r: r[:, None]), "shape"),
    "flags as a list": (altering(2, list), "type"),
    "infos dropped": (altering(4, lambda infos: {}), "keys"),
    "mask all true": (altering(4, lambda i: {**i, "_t": np.ones(4, bool)}), "'_t'"),
    "ints as floats": (altering(4, lambda i: {**i, "t": i["t"] * 1.0}), "dtype float64"),
    "one seed for all": (SharesOneSeed, r"call 1\[1\]"),
    "reset mask ignored": (IgnoresTheResetMask, r"call 9\[0\]"),
    "actions cast": (CastsActions, r"call 1\[1\]"),
    "flags swapped": (SwapsTheFlags, r"call 2\[2\]"),
    "buffer reused": (ReusesItsBuffer, "read again"),
    "last observation lost": (LosesTheLastObservation, "final_obs"),
}


def compare(fault=VectorWrapper, mode=AutoresetMode.SAME_STEP):
    with (
        stepwell.AsyncVectorEnv(ENV_FNS, autoreset_mode=mode, workers=0) as engine,
        closing(SyncVectorEnv(ENV_FNS, autoreset_mode=AutoresetMode.SAME_STEP)) as reference,
    ):
        return assert_same_run(fault(engine), reference, tour(4, dtype=np.float64))


def test_the_engine_passes_without_a_fault():
    assert compare() > 0


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_engine_is_caught(name):
    fault, place = FAULTS[name]
    with pytest.raises(AssertionError, match=place):
        compare(fault)


@pytest.mark.parametrize("wrong_mode", [AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED])
def test_the_wrong_autoreset_mode_is_caught(wrong_mode):
    with pytest.raises(AssertionError, match=r"call 2\[0\]"):
        compare(mode=wrong_mode)
