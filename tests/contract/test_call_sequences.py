"""Random sequences of calls give what a plain model of the manual gives."""

import copy
import itertools
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from stepwell import PendingCall, Pool
from tests.support.envs import SimulatorError, break_down
from tests.support.faults import pid

NUM_ENVS, BAD_ACTION = 4, 4
EVERYONE = list(range(NUM_ENVS))


class Walk(gym.Env):
    """Observes `[index, t, position]`, where the position depends on the whole episode."""

    observation_space = gym.spaces.Box(0, 2**62, (3,), np.int64)
    action_space = gym.spaces.Discrete(5)

    def __init__(self, index):
        self.index, self.wind = index, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.position = 0, (options or {}).get("start", 0)
        return self.look(), {}

    def step(self, action):
        if action == BAD_ACTION:
            break_down(self)
        self.t, self.position = self.t + 1, 7 * self.position + int(action) + self.wind
        ended, is_odd = self.t >= 2 + self.index, self.index % 2 == 1
        return self.look(), action / 2, ended and is_odd, ended and not is_odd, {"t": self.t}

    def look(self):
        return np.array([self.index, self.t, self.position])

    def set_wind(self, wind):
        self.wind = wind


def row(obs, reward=0.0, terminated=False, truncated=False, valid=False, t=None, final_obs=None):
    final_obs = None if final_obs is None else final_obs.tolist()
    return obs.tolist(), reward, terminated, truncated, valid, t, final_obs


def rows_of(batch):
    columns = batch.obs, batch.rewards, batch.terminated, batch.truncated, batch.valid
    return [
        row(*values, info.get("final_info", info).get("t"), info.get("final_obs"))
        for *values, info in zip(*columns, batch.info_list, strict=True)
    ]


class Model:
    """One environment, with autoreset and restarts."""

    def __init__(self, index, mode):
        self.env, self.mode, self.ended = Walk(index), mode, False

    def reset(self, options=None):
        self.obs, self.ended = self.env.reset(options=options)[0], False
        return row(self.obs)

    def step(self, action):
        if self.ended:
            return self.reset()
        if action == BAD_ACTION:
            outcome = 0.0, False, True, False, None
        else:
            self.obs, reward, terminated, truncated, info = self.env.step(action)
            outcome = reward, terminated, truncated, True, info["t"]
        last, self.ended = self.obs, outcome[1] or outcome[2]
        if self.ended and self.mode == "SameStep":
            self.reset()
            return row(self.obs, *outcome, last)
        return row(last, *outcome)


orders = st.permutations(EVERYONE)
subsets = st.none() | st.lists(st.sampled_from(EVERYONE), min_size=1, unique=True)
moves = st.lists(st.sampled_from([0, 1, 2, 3] * 3 + [BAD_ACTION]), min_size=4, max_size=4)
forms = st.sampled_from([np.array, list, partial(np.array, dtype=np.int32)])
starts = st.none() | st.fixed_dictionaries({"start": st.integers(1, 9)})
sending = precondition(lambda self: self.pending)


class PoolAndModel(RuleBasedStateMachine):
    def __init__(self, transport):
        super().__init__()
        self.transport, self.exits = transport, ExitStack()
        self.path = Path(self.exits.enter_context(tempfile.TemporaryDirectory()), "run")
        self.pending, self.futures = {}, {}

    @initialize(
        mode=st.sampled_from(["NextStep", "SameStep", "Disabled"]),
        on_failure=st.sampled_from(["replay", "restart", "raise"]),
    )
    def build(self, mode, on_failure):
        self.mode, self.on_failure = mode, on_failure
        options = {"autoreset_mode": mode, "on_failure": on_failure, "max_restarts": 10**6}
        env_fns = [partial(Walk, index) for index in EVERYONE]
        self.pool = Pool(env_fns, journal=True, restart_delay=0, **options, **self.transport)
        self.exits.enter_context(self.pool)
        self.models = [Model(index, mode) for index in EVERYONE]
        self.set_wind(None, 0, by_method=False)
        self.reset(None, None, wait=True)
        self.save()

    def teardown(self):
        self.exits.close()

    def free(self, wanted, to_step=False):
        """Return the ids that can be given work, and `env_ids` for them."""
        ids = [index for index in wanted or EVERYONE if index not in self.pending]
        if to_step and self.mode == "Disabled":
            ids = [index for index in ids if not self.models[index].ended]
        return ids, None if wanted is None and ids == EVERYONE else ids

    def expect(self, batch, ids, rows):
        if isinstance(batch, PendingCall):
            self.pending.update(zip(ids, rows, strict=True))
            self.futures = {key: it for key, it in self.futures.items() if set(key).isdisjoint(ids)}
            self.futures[tuple(ids)] = batch
        else:
            assert batch.env_ids.tolist() == ids
            assert rows_of(batch) == rows

    def received(self, batch):
        ids = batch.env_ids.tolist()
        self.expect(batch, ids, [self.pending.pop(index) for index in ids])

    @rule(wanted=subsets, options=starts, wait=st.booleans())
    def reset(self, wanted, options, wait):
        ids, env_ids = self.free(wanted)
        if ids:
            batch = (self.pool.reset if wait else self.pool.send_reset)(env_ids, options=options)
            self.expect(batch, ids, [self.models[index].reset(options) for index in ids])

    @rule(wanted=subsets, actions=moves, form=forms, times=st.integers(1, 4))
    def step(self, wanted, actions, form, times):
        for _ in range(times):
            self.act(self.pool.step, wanted, actions, form)

    @rule(wanted=subsets, actions=moves, form=forms)
    def send(self, wanted, actions, form):
        self.act(self.pool.send, wanted, actions, form)

    @precondition(lambda self: self.mode != "Disabled")
    @rule(
        wanted=subsets,
        steps=st.lists(moves, min_size=1, max_size=5),
        policy_in=st.sampled_from([None, "workers", "caller"]),
    )
    def roll_out(self, wanted, steps, policy_in):
        ids, env_ids = self.free(wanted)
        if not ids:
            return
        actions = np.array(steps)[:, ids] % (BAD_ACTION if self.on_failure == "raise" else 99)
        if policy_in:
            given = {"env_ids": env_ids, "inputs": actions, "policy_in": policy_in}
            rollout = self.pool.collect(lambda *_, inputs: inputs, len(steps), **given)
        else:
            rollout = self.pool.step_many(actions, env_ids)
        for batch, own in zip(rollout, actions, strict=True):
            each = zip(ids, own, strict=True)
            self.expect(batch, ids, [self.models[index].step(action) for index, action in each])

    def act(self, method, wanted, actions, form):
        ids, env_ids = self.free(wanted, to_step=True)
        if self.on_failure == "raise":
            actions = [action % BAD_ACTION for action in actions]
        if ids:
            batch = method(form([actions[index] for index in ids]), env_ids)
            self.expect(batch, ids, [self.models[index].step(actions[index]) for index in ids])

    @sending
    @rule(count=st.none() | st.integers(1, NUM_ENVS))
    def recv(self, count):
        count = count and min(count, len(self.pending))
        batch = self.pool.recv(count, count)
        assert len(batch) == (count or len(self.pending))
        self.received(batch)

    @sending
    @rule(index=st.integers(0, NUM_ENVS), wait=st.booleans())
    def result(self, index, wait):
        if not self.futures:
            return
        ids = list(self.futures)[index % len(self.futures)]
        future = self.futures.pop(ids)
        if wait:
            assert self.pool.wait([future]) == [future]
        if self.pending.keys() >= set(ids):
            assert future.result().env_ids.tolist() == list(ids)
            self.received(future.result())
        else:
            with pytest.raises(gym.error.NoAsyncCallError):
                future.result()

    @sending
    @rule(wanted=subsets)
    def discard(self, wanted):
        self.pool.discard(wanted)
        for index in wanted or EVERYONE:
            self.pending.pop(index, None)

    @sending
    @rule(order=orders)
    def give_work_to_one_in_flight(self, order):
        with pytest.raises(gym.error.AlreadyPendingCallError):
            self.pool.reset(order)

    @rule(wanted=subsets)
    def look(self, wanted):
        ids, env_ids = self.free(wanted)
        if ids:
            expected = [self.models[index].obs.tolist() for index in ids]
            assert self.pool.observe(env_ids).tolist() == expected
        ids, env_ids = self.free(wanted, to_step=True)
        if ids := [index for index in ids if not self.models[index].ended]:
            looks = self.pool.call("look", env_ids=ids)
            assert np.array_equal(looks, [self.models[index].obs for index in ids])

    @rule(wanted=subsets, wind=st.integers(0, 5), by_method=st.booleans())
    def set_wind(self, wanted, wind, by_method):
        ids, env_ids = self.free(wanted)
        if ids and by_method:
            self.pool.broadcast("set_wind", (wind,), env_ids=env_ids)
        elif ids:
            self.pool.set_attr("wind", wind, env_ids=env_ids)
        for index in ids:
            self.models[index].env.wind = wind

    @rule()
    def save(self):
        self.discard(None)
        self.pool.save(self.path)
        self.saved = copy.deepcopy(self.models)

    @rule()
    def restore(self):
        self.discard(None)
        self.models = copy.deepcopy(self.saved)
        assert np.array_equal(self.pool.restore(self.path).obs, [it.obs for it in self.models])
        assert self.pool.get_attr("wind") == tuple(it.env.wind for it in self.models)

    @precondition(lambda self: self.on_failure == "raise")
    @rule(culprit=st.sampled_from(EVERYONE), wait=st.booleans())
    def fail(self, culprit, wait):
        if culprit in self.pending or self.models[culprit].ended:
            return
        if not wait:
            self.pool.send([BAD_ACTION], [culprit])
        with pytest.raises(SimulatorError) as caught:
            self.pool.step([BAD_ACTION], [culprit]) if wait else self.pool.recv(env_ids=[culprit])
        assert caught.value.env_id == culprit
        with pytest.raises(gym.error.ResetNeeded):
            self.pool.step([0], [culprit])
        self.reset([culprit], None, wait=True)

    @precondition(lambda self: self.on_failure == "replay" and self.transport["workers"])
    @rule(wanted=subsets)
    def kill_a_worker(self, wanted):
        ids, _ = self.free(wanted)
        for victim in itertools.islice(ids, 1):
            psutil.Process(*self.pool.map(pid, env_ids=[victim])).kill()

    @invariant()
    def the_same_are_in_flight(self):
        assert self.pool.in_flight == tuple(self.pending)


def test_any_sequence_of_calls_agrees_with_the_model(transport):
    examples = settings().max_examples * (1 if transport["workers"] else 5)
    chosen = settings(max_examples=examples, stateful_step_count=60)
    run_state_machine_as_test(partial(PoolAndModel, transport), settings=chosen)
