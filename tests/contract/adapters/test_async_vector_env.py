"""`AsyncVectorEnv` takes the original's arguments and offers its methods and errors."""

import inspect
import multiprocessing
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import stepwell
from stepwell import AsyncVectorEnv, MOAsyncVectorEnv, Pool
from stepwell._backends.process.allowance import usable_cores
from tests.contract.adapters.peers import forked
from tests.support.envs import Counter, T, counters, noop, staggered, wait_for
from tests.support.reference import assert_same_run, tour

IN_WORKERS = {"workers": 2}

STARTS = {
    "reset": lambda envs: envs.reset_async(),
    "step": lambda envs: envs.step_async(noop()),
    "call": lambda envs: envs.call_async("index"),
}


@pytest.fixture
def envs(transport):
    with AsyncVectorEnv(counters(length=9), **transport) as envs:
        envs.reset()
        yield envs


def test_it_is_a_vector_env_over_a_pool(envs):
    assert isinstance(envs, gym.vector.VectorEnv)
    assert isinstance(envs.pool, Pool)
    assert envs.unwrapped is envs
    assert repr(envs) == "AsyncVectorEnv(num_envs=4)"


def test_positional_arguments_are_in_the_order_of_the_original():
    original = list(inspect.signature(gym.vector.AsyncVectorEnv.__init__).parameters)
    assert list(inspect.signature(AsyncVectorEnv.__init__).parameters)[: len(original)] == original


@pytest.mark.parametrize(
    "arguments",
    [{"shared_memory": False}, {"daemon": False}, {"worker": None}, {"max_concurrency": 1}],
    ids=str,
)
def test_arguments_of_the_original_are_accepted(arguments):
    with (
        AsyncVectorEnv(staggered(), **arguments) as engine,
        closing(SyncVectorEnv(staggered())) as reference,
    ):
        assert_same_run(engine, reference, tour(4))


def test_a_custom_worker_is_refused():
    with pytest.raises(ValueError, match="worker"):
        AsyncVectorEnv(counters(), worker=lambda *arguments: None)


def test_the_autoreset_mode_shows_as_a_member_even_if_given_as_a_string(mode):
    class Untouched(Counter):
        # Not Counter's, into which the SyncVectorEnv of Gymnasium 1.2 writes its own mode.
        metadata = {}  # noqa: RUF012

    with AsyncVectorEnv([Untouched] * 2, autoreset_mode=mode.value, workers=0) as envs:
        assert envs.autoreset_mode is envs.metadata["autoreset_mode"] is mode
    assert Untouched.metadata == {}


def test_the_default_mode_is_next_step(envs):
    assert envs.autoreset_mode is AutoresetMode.NEXT_STEP


def test_seeds_and_generators_are_those_of_the_environments(envs):
    envs.reset(seed=[5, 3, 9, 1])
    assert envs.np_random_seed == (5, 3, 9, 1)
    expected = [np.random.default_rng(seed).random() for seed in (5, 3, 9, 1)]
    assert [generator.random() for generator in envs.np_random] == expected


def bounded(index):
    return Counter(index, observation_space=gym.spaces.Box(0, 50 + index, (3,)))


@pytest.mark.parametrize(
    "observation_mode",
    ["different", (gym.spaces.Box(0, 99, (4, 3)), gym.spaces.Box(0, 99, (3,)))],
    ids=["different", "given spaces"],
)
def test_observation_modes_give_the_spaces_of_the_reference(observation_mode, transport):
    env_fns = [partial(bounded, index) for index in range(4)]
    with (
        AsyncVectorEnv(env_fns, observation_mode=observation_mode, **transport) as engine,
        closing(SyncVectorEnv(env_fns, observation_mode=observation_mode)) as reference,
    ):
        assert_same_run(engine, reference, tour(4))


def test_different_observation_spaces_must_still_share_a_shape(transport):
    env_fns = [Counter, partial(Counter, observation_space=gym.spaces.Box(0, 1, (2,)))]
    with pytest.raises(RuntimeError, match="shape"):
        AsyncVectorEnv(env_fns, observation_mode="different", **transport)


def test_a_reset_mask_is_neither_taken_from_the_caller_nor_passed_on(envs):
    options = {"reset_mask": np.array([False, True, False, False]), "level": 2}
    envs.reset(seed=10, options=options)
    assert list(options) == ["reset_mask", "level"]
    assert envs.get_attr("options") == ([None], [None, {"level": 2}], [None], [None])
    assert envs.get_attr("seeds")[1] == [None, 11]


def test_an_environment_cannot_change_the_options_of_the_caller(transport):
    options = {"level": 2}
    env_fns = counters(on_reset=lambda env: env.options[-1].clear())
    with AsyncVectorEnv(env_fns, **transport) as envs:
        envs.reset(options=options)
    assert options == {"level": 2}


@pytest.mark.parametrize(
    ("mask", "error"),
    [
        ([True] * 4, TypeError),
        (np.ones(4, int), TypeError),
        (np.ones(3, bool), ValueError),
        (np.zeros(4, bool), ValueError),
    ],
    ids=["list", "ints", "short", "all false"],
)
def test_a_bad_reset_mask_resets_nothing(envs, mask, error):
    with pytest.raises(error, match="reset_mask"):
        envs.reset(options={"reset_mask": mask})
    assert envs.get_attr("episode") == (0, 0, 0, 0)


def test_a_refused_call_is_not_left_pending(envs):
    with pytest.raises(ValueError, match="action"):
        envs.step_async(noop(2))
    with pytest.raises(ValueError, match="seed"):
        envs.reset_async(seed=[1])
    with pytest.raises(AttributeError, match="gaol"):
        envs.call("gaol")
    assert envs.step(noop())[0].tolist() == [[index, 0, 1] for index in range(4)]


def test_each_call_can_be_made_in_two_halves(envs):
    envs.step_async(noop())
    assert envs.step_wait()[0][:, T].tolist() == [1] * 4
    envs.call_async("run", lambda env, a, *, b: env.index + a + b, 10, b=100)
    assert envs.call_wait() == (110, 111, 112, 113)
    envs.reset_async(seed=20)
    assert envs.reset_wait(timeout=30)[0][:, T].tolist() == [0] * 4
    assert envs.np_random_seed == (20, 21, 22, 23)


@pytest.mark.parametrize("pending", STARTS)
def test_a_pending_call_admits_only_its_own_wait(envs, pending):
    STARTS[pending](envs)
    for name, start in STARTS.items():
        with pytest.raises(AlreadyPendingCallError) as caught:
            start(envs)
        assert caught.value.name == pending
        if name != pending:
            with pytest.raises(NoAsyncCallError):
                getattr(envs, f"{name}_wait")()
    with pytest.raises(AlreadyPendingCallError):
        envs.set_attr("goal", 1)

    getattr(envs, f"{pending}_wait")()
    with pytest.raises(NoAsyncCallError) as caught:
        getattr(envs, f"{pending}_wait")()
    assert caught.value.name == pending


@pytest.fixture
def timed_out(tmp_path):
    """A vector environment whose first step has outlasted a wait, and may now finish."""
    gate = tmp_path / "gate"
    with AsyncVectorEnv(counters(length=9, on_step=wait_for(gate)), **IN_WORKERS) as envs:
        envs.reset()
        envs.step_async(noop())
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(timeout=0.01)
        gate.touch()
        yield envs


def test_a_wait_that_timed_out_can_be_repeated(timed_out):
    assert timed_out.step_wait()[0][:, T].tolist() == [1] * 4


def test_a_step_after_a_timeout_gets_its_own_result(timed_out):
    assert timed_out.step(noop())[0][:, T].tolist() == [2] * 4


def test_a_reset_after_a_timeout_gets_its_own_result(timed_out):
    assert timed_out.reset()[0].tolist() == [[index, 1, 0] for index in range(4)]


def test_get_attr_calls_a_callable_and_set_attr_splits_a_list(envs):
    envs.set_attr("goal", [5, 6, 7, lambda: "called"])
    assert envs.get_attr("goal") == (5, 6, 7, "called")


@pytest.mark.parametrize("arguments", [{"terminate": True}, {"timeout": 0.05}], ids=str)
def test_close_can_end_a_step_that_never_returns(arguments, tmp_path):
    envs = AsyncVectorEnv(counters(on_step=wait_for(tmp_path / "never")), **IN_WORKERS)
    envs.reset()
    envs.step_async(noop())
    envs.close(**arguments)
    assert envs.closed


def test_a_closed_environment_refuses_every_call(envs):
    envs.close()
    assert envs.closed
    for name, start in STARTS.items():
        with pytest.raises(ClosedEnvironmentError):
            start(envs)
        with pytest.raises(ClosedEnvironmentError):
            getattr(envs, f"{name}_wait")()


def test_the_multi_objective_class_shows_the_unbatched_reward_space(transport):
    space = gym.spaces.Box(0, 9, (3,), np.int32)
    env_fns = [
        lambda env_fn=env_fn: gym.Wrapper(env_fn())
        for env_fn in counters(reward_space=space, pay=lambda env: np.full(3, env.index))
    ]
    with MOAsyncVectorEnv(env_fns, **transport) as envs:
        assert isinstance(envs, gym.vector.VectorEnv)
        assert envs.reward_space == space
        envs.reset()
        assert envs.step(noop())[1].tolist() == [[index] * 3 for index in range(4)]


@pytest.mark.may_hold
@pytest.mark.needs(package="mo_gymnasium")
def test_the_multi_objective_class_gives_mo_gymnasiums_results(mode):
    from mo_gymnasium.wrappers.vector import MOAsyncVectorEnv

    env_fns = staggered(
        2,
        reward_space=gym.spaces.Box(0, 9, (2,), np.float64),
        pay=lambda env: env.np_random.random(2),
        inform=lambda env: {"t": env.t},
    )
    with (
        stepwell.MOAsyncVectorEnv(env_fns, autoreset_mode=mode, workers=0) as ours,
        forked(MOAsyncVectorEnv, env_fns, autoreset_mode=mode) as peer,
    ):
        assert ours.reward_space == peer.reward_space
        assert assert_same_run(ours, peer, tour(2, steps=4)) > 0


@pytest.mark.parametrize(("limit", "workers"), [(6, 2), (np.int64(1), 1)])
def test_max_concurrency_never_raises_the_number_of_workers(limit, workers, monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "2")
    with AsyncVectorEnv(counters(6), max_concurrency=limit) as envs:
        assert len(set(envs.pool.worker_of)) == min(workers, usable_cores())
        assert envs.max_concurrency == limit


@pytest.mark.parametrize(
    "arguments",
    [{"max_concurrency": 0}, {"max_concurrency": "2"}, {"max_concurrency": 1, "workers": 2}],
    ids=str,
)
def test_a_bad_max_concurrency_is_named(arguments):
    with pytest.raises(ValueError, match="max_concurrency"):
        AsyncVectorEnv(counters(), **arguments)
