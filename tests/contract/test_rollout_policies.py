"""What a rollout's policy may hold and return, and what its mistakes lead to."""

import pickle
import random
import threading

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, ResetNeeded

from stepwell import PolicyOutput, Pool
from tests.support.envs import SimulatorError, T, counters, noop, wait_for, when

routes = pytest.mark.parametrize("policy_in", ["workers", "caller"])
IN_WORKERS = {"workers": 2}


def idle(obs, env_ids, episode_start, **others):
    return noop(len(env_ids))


@pytest.fixture
def pool(transport):
    with Pool(counters(4, 99), on_failure="replay", **transport) as pool:
        pool.reset()
        yield pool


@routes
def test_an_error_in_the_policy_is_the_callers(pool, policy_in, tmp_path):
    def faulty(obs, env_ids, episode_start):
        if 0 in env_ids and obs[0, T] == 3:
            raise SimulatorError("the network is down")
        return noop(len(env_ids))

    with pytest.raises(SimulatorError, match=r"8 steps, of which env.* took 3") as caught:
        pool.collect(faulty, 8, policy_in=policy_in)
    assert "faulty" in [entry.name for entry in caught.traceback]
    taken = [caught.value.steps_taken[env_id] for env_id in range(4)]
    assert pool.observe()[:, T].tolist() == taken
    assert pool.statistics().exceptions == 0
    pool.save(tmp_path / "saved")
    assert pool.restore(tmp_path / "saved").obs[:, T].tolist() == taken
    assert (pool.collect(idle, 2).last_obs[:, T] - taken).tolist() == [2] * 4


OUTPUTS = {
    "none": (lambda n, t: None, "must hold an action for each"),
    "too many": (lambda n, t: noop(n + 1), r"has shape \(\d,\), but \d environments"),
    "too wide": (lambda n, t: np.zeros((n, 2), int), r"has shape \(\d, 2\)"),
    "short record": (lambda n, t: PolicyOutput(noop(n), {"v": 1.0}), r"record\['v'\] has shape"),
    "changing record": (lambda n, t: PolicyOutput(noop(n), {f"v{t}": noop(n)}), "but had"),
    "late record": (lambda n, t: PolicyOutput(noop(n), t and {"v": noop(n)}), "but had {}"),
    "unasked state": (lambda n, t: PolicyOutput(noop(n), state=noop(n)), "its first `state`"),
}


@routes
def test_a_wrong_output_is_named_and_the_pool_goes_on(pool, policy_in):
    for output, message in OUTPUTS.values():
        pool.reset()
        with pytest.raises(ValueError, match=message) as caught:
            pool.collect(
                lambda obs, ids, _, f=output: f(len(ids), int(obs[0, T])), 4, policy_in=policy_in
            )
        assert pool.step(noop()).obs[0, T] == caught.value.steps_taken[0] + 1


def test_mistaken_arguments_are_refused_before_any_step(pool):
    for error, message, call in [
        (ValueError, "steps must be a whole number", lambda: pool.collect(idle, 0)),
        (ValueError, "steps must be a whole number", lambda: pool.collect(idle, 2.0)),
        (TypeError, "policy must be a function", lambda: pool.collect(noop(), 2)),
        (ValueError, "policy_in must be", lambda: pool.collect(idle, 2, policy_in="gpu")),
        (ValueError, r"is \[2, 4, ...\] here", lambda: pool.collect(idle, 2, inputs=noop())),
        (ValueError, r"state has shape \(3,\)", lambda: pool.collect(idle, 2, state=(noop(3),))),
        (MemoryError, "take fewer steps", lambda: pool.collect(idle, 10**12)),
        (ValueError, r"\[steps, envs, ...\]", lambda: pool.step_many(noop())),
        (ValueError, "one or more", lambda: pool.step_many([])),
        (ValueError, "one or more", lambda: pool.step_many(3)),
        (ValueError, "That is step 1", lambda: pool.step_many([noop(), noop(3)])),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert pool.step(noop()).obs[:, T].tolist() == [1] * 4


def test_a_rollout_needs_free_environments_that_reset_themselves():
    with Pool(counters(), workers=0) as pool:
        with pytest.raises(ResetNeeded):
            pool.collect(idle, 1)
        pool.send_reset()
        with pytest.raises(AlreadyPendingCallError):
            pool.step_many([noop()])
    with Pool(counters(), workers=0, autoreset_mode="Disabled") as pool:
        pool.reset()
        with pytest.raises(ValueError, match="needs autoreset_mode"):
            pool.collect(idle, 1)


def test_a_policy_that_does_not_pickle_runs_in_the_caller():
    lock = threading.Lock()

    def locked(obs, env_ids, episode_start):
        with lock:
            return noop(len(env_ids))

    with Pool(counters(), **IN_WORKERS) as pool:
        pool.reset()
        with pytest.raises(pickle.PicklingError, match='policy_in="caller"'):
            pool.collect(locked, 2)
        assert pool.collect(locked, 2, policy_in="caller").last_obs[:, T].tolist() == [2] * 4


def test_the_caller_serves_one_block_while_another_is_stuck(tmp_path):
    def release_at_the_end(obs, env_ids, episode_start):
        if 3 in env_ids and obs[0, T] == 19:
            (tmp_path / "go").touch()
        return noop(len(env_ids))

    env_fns = counters(4, 99, on_step=when(wait_for(tmp_path / "go"), index=0))
    with Pool(env_fns, **IN_WORKERS) as pool:
        pool.reset()
        assert len(pool.collect(release_at_the_end, 20, policy_in="caller")) == 20


GENERATORS = {
    "Generator": (np.random.default_rng, lambda it: it.random()),
    "RandomState": (np.random.RandomState, lambda it: it.rand()),
    "Random": (random.Random, lambda it: it.random()),
    "space": (lambda seed: spaces.Box(0, 1, (), np.float64, seed), lambda it: it.sample()),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_a_generator_in_the_policy_never_repeats_but_a_seeded_run_does(name):
    make, draw = GENERATORS[name]

    def run(pool, generator):
        def policy(obs, env_ids, episode_start):
            return PolicyOutput(noop(len(obs)), {"drawn": [draw(generator) for _ in obs]})

        return np.array([pool.collect(policy, 3).record["drawn"] for _ in range(2)])

    with Pool(counters(), **IN_WORKERS) as pool:
        pool.reset()
        drawn = run(pool, make(0))
        assert len(np.unique(drawn)) == drawn.size
        assert np.array_equal(run(pool, make(0)), drawn)


CALLS = 0


def uses_globals(obs, env_ids, episode_start):
    global CALLS
    CALLS += 1
    return np.random.randint(5, size=len(env_ids))


def test_environments_are_not_blamed_for_the_globals_that_a_policy_uses():
    with Pool(counters(), seeding="episode", **IN_WORKERS) as pool:  # A warning would be an error.
        for _ in range(2):
            pool.reset(seed=0)
            actions = pool.collect(uses_globals, 9).actions
            pool.step(noop())
        assert not np.array_equal(actions[:, :2], actions[:, 2:])


@routes
def test_nested_inputs_and_state_are_divided_by_row_and_are_not_changed(pool, policy_in):
    def add_up(obs, env_ids, episode_start, inputs, state):
        state[0][:] += inputs["a"]
        return PolicyOutput(noop(len(obs)), state=(state[0], {"b": state[1]["b"] + inputs["b"]}))

    inputs = {"a": [[1, 2, 3]] * 2, "b": np.arange(12).reshape(2, 3, 2)}
    state = np.zeros(3, int), {"b": np.zeros((3, 2), int)}
    given = {"env_ids": [3, 0, 2], "inputs": inputs, "state": state, "policy_in": policy_in}
    first, second = pool.collect(add_up, 2, **given).state
    assert first.tolist() == [2, 4, 6]
    assert second["b"].tolist() == inputs["b"].sum(0).tolist()
    assert not state[0].any()
