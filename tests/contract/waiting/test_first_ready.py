"""`send` and `recv`."""

import collections
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError
from hypothesis import given
from hypothesis import strategies as st

from stepwell import Pool
from tests.support.compare import assert_identical
from tests.support.envs import (
    INDEX,
    SimulatorError,
    T,
    break_down,
    counters,
    noop,
    staggered,
    wait_for,
    when,
)

pytestmark = pytest.mark.timeout(60)


def rows(batch):
    fields = batch.obs, batch.rewards, batch.terminated, batch.truncated, batch.valid
    return zip(batch.env_ids, zip(*fields, batch.info_list, strict=True), strict=True)


@given(
    takes=st.lists(st.tuples(st.integers(1, 5), st.integers(0, 4)), min_size=20, max_size=40),
    mode=st.sampled_from(["NextStep", "SameStep"]),
)
def test_each_trajectory_equals_the_reference(takes, mode, transport):
    env_fns = staggered(5, pay=lambda env: env.np_random.random(), inform=lambda env: {"t": env.t})
    seen = collections.defaultdict(list)
    with Pool(env_fns, autoreset_mode=mode, **transport) as pool:
        pool.send_reset(seed=1)
        for least, more in takes:
            batch = pool.recv(least, least + more)
            assert least <= len(batch) <= least + more
            for env_id, row in rows(batch):
                seen[env_id].append(row)
            pool.send(noop(len(batch)), batch.env_ids)

    with Pool(env_fns, autoreset_mode=mode, workers=0) as pool:
        batches = [pool.reset(seed=1), *[pool.step(noop(5)) for _ in takes]]
    for env_id, own in seen.items():
        assert_identical(own, [dict(rows(batch))[env_id] for batch in batches][: len(own)])


def test_the_others_go_on_while_one_resets(tmp_path):
    env_fns = counters(on_reset=when(wait_for(tmp_path / "go"), index=0))
    with Pool(env_fns, workers=4) as pool:
        pool.send_reset()
        for _ in range(300):
            batch = pool.recv(1)
            assert 0 not in batch.env_ids
            pool.send(noop(len(batch)), batch.env_ids)
        (tmp_path / "go").touch()
        assert pool.recv().env_ids[0] == 0


def test_nobody_starves_with_a_fixed_batch_shape(transport):
    turns = collections.Counter()
    with Pool(counters(7), **transport) as pool:
        pool.send_reset()
        for _ in range(70):
            time.sleep(0.002)
            batch = pool.recv(max_envs=2)
            assert batch.obs[:, INDEX].tolist() == batch.env_ids.tolist()
            assert batch.obs.shape == (2, 3)
            turns.update(batch.env_ids.tolist())
            pool.send(noop(2), batch.env_ids)
    assert min(turns[env_id] for env_id in range(7)) >= 5


def test_two_halves_come_back_in_turn_and_whole(transport):
    with Pool([partial(gym.make, "CartPole-v1")] * 8, **transport) as pool:
        halves = [[0, 2, 4, 6], [1, 3, 5, 7]]
        for half in halves:
            pool.send_reset(half)
        for turn in range(200):
            batch = pool.recv(env_ids=halves[turn % 2])
            assert batch.env_ids.tolist() == halves[turn % 2]
            pool.send(noop(), batch.env_ids)


def test_a_timeout_loses_nothing(tmp_path):
    env_fns = counters(on_step=when(wait_for(tmp_path / "go"), index=3))
    with Pool(env_fns, workers=2) as pool:
        pool.reset()
        pool.send(noop())
        for timeout in (0, 0.05):
            with pytest.raises(TimeoutError):
                pool.recv(3, timeout=timeout)
        assert pool.in_flight == (0, 1, 2, 3)
        (tmp_path / "go").touch()
        assert pool.recv().obs[:, T].tolist() == [1] * 4


def test_step_waits_for_its_own_environments_alone(tmp_path):
    env_fns = counters(on_step=when(wait_for(tmp_path / "go"), index=0))
    with Pool(env_fns, workers=2) as pool:
        pool.reset()
        pool.send(noop(2), [0, 1])
        assert pool.step(noop(2), [2, 3]).env_ids.tolist() == [2, 3]
        (tmp_path / "go").touch()
        assert pool.recv().env_ids.tolist() == [0, 1]


def test_more_requests_than_a_worker_can_be_posted_at_once(transport):
    with Pool(counters(100), **transport) as pool:
        for env_id in reversed(range(100)):
            pool.send_reset([env_id])
        assert pool.recv().obs[:, INDEX].tolist() == list(reversed(range(100)))


def test_calls_out_of_order_change_nothing(transport):
    with Pool(counters(), **transport) as pool:
        pool.reset()
        with pytest.raises(NoAsyncCallError):
            pool.recv()
        pool.send(noop(2), [1, 2])
        for again in (pool.send, pool.step):
            with pytest.raises(AlreadyPendingCallError, match="environment 2"):
                again(noop(2), [2, 3])
        with pytest.raises(ValueError, match="more than the 2 in flight"):
            pool.recv(3)
        with pytest.raises(NoAsyncCallError, match="no one send"):
            pool.recv(env_ids=[1])
        pool.recv()
        assert pool.observe()[:, T].tolist() == [0, 1, 1, 0]


def test_a_failure_costs_only_the_request_that_it_was_in(transport):
    with Pool(counters(on_step=when(break_down, index=3)), **transport) as pool:
        pool.reset()
        pool.send(noop(3), [0, 1, 2])
        pool.send(np.zeros(1, int), [3])
        with pytest.raises(SimulatorError):
            pool.recv()
        assert pool.recv().obs[:, T].tolist() == [1, 1, 1]


def test_reset_is_enough_after_a_failure_in_recv(transport):
    with Pool(counters(on_step=when(break_down, index=3, episode=0)), **transport) as pool:
        pool.reset()
        for half in ([2, 3], [0, 1]):
            pool.send(noop(2), half)
        with pytest.raises(SimulatorError):
            pool.recv()
        pool.reset()
        assert pool.step(noop()).valid.all()
