"""A plain lock step takes few calls, and is a step like any other to all that comes around it."""

import logging
import os
import signal
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ClosedEnvironmentError, ResetNeeded
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import stepwell
from stepwell import AsyncVectorEnv, Pool
from tests.support.compare import assert_identical
from tests.support.envs import T, counters, noop, sample_observation, staggered, wait_for, when
from tests.support.faults import kill, once
from tests.support.runs import results
from tests.support.signals import handling, signal_caller

pytestmark = pytest.mark.fast_link
OURS = os.path.dirname(stepwell.__file__)
in_c = pytest.mark.skipif(not stepwell.accelerated, reason="counts the calls that C saves")


def calls_of(function):
    """Returns how many of Stepwell's Python functions a call enters."""
    entered = []
    sys.setprofile(lambda frame, event, _: entered.append((event, frame.f_code.co_filename)))
    try:
        function()
    finally:
        sys.setprofile(None)
    return sum(event == "call" and name.startswith(OURS) for event, name in entered)


@in_c
@pytest.mark.parametrize("on_failure", ["raise", "restart", "replay"])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_caller_enters_three_functions_for_a_step_with_endings_and_infos(mode, on_failure):
    env_fns = counters(4, 1, inform=lambda env: {"t": env.t} if env.t else {})
    with Pool(env_fns, workers=2, autoreset_mode=mode, on_failure=on_failure) as pool:
        pool.reset()
        counts = [calls_of(lambda: pool.step(noop())) for _ in range(60)]
    # A worker that is kept from its core for long makes one step take the general way.
    assert min(counts[20::2]) == min(counts[21::2]) == 3


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(5),
        spaces.Box(0, 9, (2, 3)),
        spaces.Dict(a=spaces.Tuple([spaces.Discrete(3)] * 2)),
    ],
    ids=["number", "array", "nested"],
)
def test_arrays_of_every_kind_give_what_a_loop_gives(space, copy, mode):
    hooks = {
        "observe": sample_observation,
        "inform": lambda env: {"late": 1} if env.episode else {},
    }
    env_fns = staggered(5, observation_space=space, action_space=spaces.Box(0, 9, (2,)), **hooks)
    whole = np.arange(20).reshape(5, 4) % 9
    kinds = [whole[:, :2].astype(code) for code in [*"?bBhHiIlLqQefd", ">f4"]]
    with (
        Pool(env_fns, workers=2, autoreset_mode=mode, copy=copy) as pool,
        Pool(env_fns, workers=0, autoreset_mode=mode) as plain,
    ):
        for each in pool, plain:
            each.reset(seed=0)
        for actions in [*kinds, whole[:, ::2], np.asfortranarray(kinds[-2]), kinds[-2][:, None]]:
            assert_identical(results(pool.step(actions)), results(plain.step(actions)))
        assert_identical(pool.get_attr("actions"), plain.get_attr("actions"))
        pool.step(kinds[0])
        with pytest.raises(ValueError, match="need shape"):
            pool.step(kinds[0][:4])


class Word(str):
    """Equals a `str`, and can be changed."""


def speaking(say, **hooks):
    space = spaces.Dict(t=spaces.Discrete(9999), text=spaces.Text(9))
    return {
        "observation_space": space,
        "observe": lambda env: {"t": env.t, "text": say(env)},
        **hooks,
    }


def now_and_then(env):
    return f"{env.index} {env.episode} {env.t // 23}"


@in_c
def test_text_that_stays_the_same_leaves_a_step_plain_on_both_sides():
    def count(env):
        env.entered = []
        sys.setprofile(lambda frame, event, _: env.entered.append(frame.f_code.co_name))

    def counted(env):
        sys.setprofile(None)
        return env.entered.count("overflow")

    with Pool(counters(2, 9999, **speaking(lambda env: f"go {env.index}")), workers=1) as pool:
        pool.reset()
        for _ in range(50):
            pool.step(noop(2))
        pool.map(count, env_ids=[0])
        assert min(calls_of(lambda: pool.step(noop(2))) for _ in range(300)) == 4
        assert pool.map(counted, env_ids=[0])[0] < 300  # The general way has three for a step.


@pytest.mark.parametrize("copy", [True, False])
def test_text_that_changes_now_and_then_is_what_a_loop_gives(mode, copy):
    inform = {"inform": lambda env: {"note": "text"} if env.t % 17 == 16 else {}}
    env_fns = counters(4, 61, **speaking(now_and_then, **inform))
    is_manual = AutoresetMode(mode) is AutoresetMode.DISABLED
    with (
        AsyncVectorEnv(env_fns, workers=2, autoreset_mode=mode, copy=copy) as ours,
        closing(SyncVectorEnv(env_fns, autoreset_mode=mode)) as theirs,
    ):
        assert_identical(ours.reset(seed=0), theirs.reset(seed=0))
        for t in range(300):
            step = theirs.step(noop())
            assert_identical(ours.step(noop()), step)
            mask = (np.arange(4) == t % 97) | (step[2] | step[3]) & is_manual
            if mask.any():
                each = [it.reset(options={"reset_mask": mask}) for it in (ours, theirs)]
                assert_identical(*each)


def play(pool):
    for sent in pool.send_play(np.zeros((4, 30), int), chunked=True).values():
        sent.result()


@pytest.mark.parametrize(
    "between",
    [
        lambda pool: pool.step(noop(2), env_ids=[1, 2]).obs,
        lambda pool: pool.send(noop()).result().obs,
        lambda pool: pool.step(noop().tolist()).obs,
        lambda pool: pool.step_many([noop()] * 30).obs["text"].tolist(),
        lambda pool: pool.collect(lambda *_: noop(), 30, policy_in="caller", groups=1).last_obs,
        play,
    ],
    ids=["subset", "send", "list", "step_many", "collect", "send_play"],
)
def test_text_is_right_in_and_after_other_calls(between):
    def run(pool):
        pool.reset()
        return [between(pool) if t % 5 == 4 else pool.step(noop()).obs for t in range(150)]

    env_fns = counters(4, 999, **speaking(now_and_then))
    build = partial(Pool, env_fns, autoreset_mode="Disabled" if between is play else "NextStep")
    with build(workers=2) as pool, build(workers=0) as plain:
        assert_identical(run(pool), run(plain))


class Unloadable:
    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        return int, ("no number",)


@pytest.mark.parametrize("spoiler", [threading.Lock, Unloadable])
def test_new_text_arrives_though_its_step_was_abandoned_and_its_reply_lost(spoiler, tmp_path):
    def hook(env):
        notify(env)
        wait_for(tmp_path / "go")(env)

    def interrupt(number, frame):
        raise InterruptedError

    notify = signal_caller(signal.SIGUSR1)
    hooks = speaking(
        lambda env: "new" if env.t >= 30 else "old",
        inform=lambda env: {"spoiler": spoiler()} if env.t == 30 else {},
        on_step=when(hook, t=30),
    )
    with Pool(counters(1, 99, **hooks), workers=1) as pool, handling(signal.SIGUSR1, interrupt):
        pool.reset()
        for _ in range(29):
            pool.step(noop(1))
        with pytest.raises(InterruptedError):
            pool.step(noop(1))
        (tmp_path / "go").touch()
        assert pool.step(noop(1)).obs["text"] == ("new",)  # It was sent before the loss was known.
        with pytest.raises(ResetNeeded):
            pool.step(noop(1))


def test_a_value_that_only_equals_the_text_before_is_sent_and_copied():
    def say(env):
        if env.t % 10 < 5:
            return "same"
        word = Word("same")
        word.t = env.t
        return word

    with Pool(counters(2, 99, **speaking(say)), workers=1) as pool:
        pool.reset()
        for t in range(1, 60):
            text = pool.step(noop(2)).obs["text"][1]
            assert getattr(text, "t", None) == (None if t % 10 < 5 else t)


def test_text_is_right_after_a_workers_death(tmp_path):
    hook = when(once(tmp_path / "done", kill), index=1, t=30)
    env_fns = counters(2, 99, **speaking(lambda env: str(min(env.t // 23, 1)), on_step=hook))
    with Pool(env_fns, workers=2, on_failure="restart") as pool:
        pool.reset()
        seen = [pool.step(noop(2)).obs for _ in range(70)]
    assert seen[-1]["t"].tolist() == [70, 39]
    assert all(it["text"] == tuple(str(min(t // 23, 1)) for t in it["t"]) for it in seen)


def test_actions_too_large_for_a_message_arrive():
    env_fns = counters(2, 9, action_space=spaces.Box(0, 9, (3000,), np.float64))
    with Pool(env_fns, workers=2) as pool:
        pool.reset()
        for t in range(3):
            pool.step(np.full((2, 3000), t, np.float64))
        assert [it.sum() for it in pool.get_attr("actions")[1]] == [0, 3000, 6000]


def test_a_replacement_gets_the_step_that_was_lost_and_the_later_ones(tmp_path):
    hook = when(once(tmp_path / "done", kill), index=3, t=20)
    with Pool(counters(4, 99, on_step=hook), workers=2, on_failure="restart") as pool:
        pool.reset()
        seen = [pool.step(np.full(4, t % 5)).obs[:, T].tolist() for t in range(40)]
        assert seen[-1] == [40, 40, 19, 19]
        assert pool.get_attr("actions")[3] == [t % 5 for t in range(21, 40)]


def fail(env):
    raise OSError("once")


@pytest.mark.parametrize("fault", [kill, fail])
@pytest.mark.parametrize("at", [2, 257, 258, 259, 700])
def test_a_replay_has_the_actions_of_plain_steps_as_they_were_given(fault, at, tmp_path):
    def spoil(env):
        env.spoilt = [*getattr(env, "spoilt", []), (env.actions[-1].dtype, env.actions[-1].sum())]
        env.actions[-1][:] = 0

    def hook(env):
        when(once(tmp_path / "done", fault), index=3, t=at)(env)
        spoil(env)

    env_fns = counters(4, 999, action_space=spaces.Box(0, 9999, (2,)), on_step=hook)
    arrays, given = [np.zeros((4, 2), it) for it in (np.float32, np.int16)], []
    with Pool(env_fns, workers=2, on_failure="replay") as pool:
        pool.reset(seed=0)
        for t in range(720):
            actions = arrays[t % 7 == 0]  # The caller fills the same arrays again.
            actions[:] = t + np.arange(4)[:, None]
            given.append(actions.copy())
            assert pool.step(actions).obs[:, T].tolist() == [t + 1] * 4
        expected = [[(it.dtype, it[row].sum()) for it in given] for row in range(4)]
        assert list(pool.get_attr("spoilt")) == expected
        assert pool.statistics().replays[3] == 1


@pytest.mark.parametrize("on_failure", ["restart", "replay"])
@pytest.mark.parametrize("in_rollout", [False, True])
def test_a_step_that_fails_as_a_whole_leaves_no_stopped_row(on_failure, in_rollout):
    def inform(env):
        return np.zeros(2) if (env.index, env.t) == (1, 40) else {}

    env_fns = counters(2, 99, on_step=when(fail, index=0, t=40), inform=inform)
    with Pool(env_fns, workers=1, on_failure=on_failure) as pool:
        pool.reset()
        run = pool.step_many if in_rollout else lambda steps: list(map(pool.step, steps))
        with pytest.raises(ValueError, match="truth value"):
            run(np.zeros((50, 2), int))
        assert not pool.reset().truncated.any()
        assert pool.step(noop(2)).obs[:, T].tolist() == [1, 1]


def test_the_journal_drops_old_actions_though_every_step_is_plain():
    env_fns = counters(2, 5, action_space=spaces.Box(0, 9, (900,), np.float64))
    actions = np.zeros((2, 900))
    with Pool(env_fns, workers=1, journal=True, autoreset_mode="SameStep") as pool:
        pool.reset()
        tracemalloc.start()
        try:
            for _ in range(3000):
                pool.step(actions)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak < 3000 * actions.nbytes / 3


@pytest.mark.parametrize("seconds", [0, 0.2])
def test_a_handler_may_save_while_a_step_waits(seconds, tmp_path):
    saving = partial(Pool.save, path=tmp_path / "saved")
    assert stepping_with(saving, seconds, journal=True) == STEPS
    with Pool(counters(2, 99), workers=0, journal=True) as other:
        assert other.restore(tmp_path / "saved").obs[:, T].tolist() == [3, 3]


def stepping_with(handler, seconds=0.2, **options):
    """Returns five steps, of which the third is interrupted while the caller waits for it in C."""
    notify = signal_caller(signal.SIGUSR1)

    def hook(env):
        notify(env)
        time.sleep(seconds)

    pool = Pool(counters(2, 99, on_step=when(hook, index=0, t=3)), workers=2, **options)
    with pool, handling(signal.SIGUSR1, lambda number, frame: handler(pool)):
        pool.reset()
        return [pool.step(noop(2)).obs[:, T].tolist() for _ in range(5)]


STEPS = [[t, t] for t in range(1, 6)]


@pytest.mark.parametrize("seconds", [0, 0.2])
def test_a_handler_may_ask_and_send_calls_while_a_step_waits(seconds):
    seen = []

    def handler(pool):
        seen.append(pool.get_attr("t"))
        pool.send_call("run", [lambda env: time.sleep(0.05)])

    assert stepping_with(handler, seconds=seconds) == STEPS
    assert seen == [(3, 3)]


def test_a_handler_may_not_step_while_a_step_waits():
    def handler(pool):
        for _ in range(2):
            with pytest.raises(RuntimeError, match="signal handler can't step"):
                pool.step(noop(2))

    assert stepping_with(handler) == STEPS


def test_a_handler_may_close_while_a_step_waits():
    with pytest.raises(ClosedEnvironmentError):
        stepping_with(Pool.close)


def test_a_second_thread_is_refused_while_a_step_waits(tmp_path):
    def hook(env):
        (tmp_path / "waiting").touch()
        wait_for(tmp_path / "go")(env)

    def intrude():
        wait_for(tmp_path / "waiting")(None)
        for call in (lambda: envs.step(noop(2)), lambda: envs.get_attr("t")) * 20:
            try:
                call()
            except RuntimeError as error:
                errors.append(str(error))
        (tmp_path / "go").touch()

    errors, thread = [], threading.Thread(target=intrude)
    with AsyncVectorEnv(counters(2, 99, on_step=when(hook, index=0, t=3)), workers=2) as envs:
        envs.reset()
        thread.start()
        assert [envs.step(noop(2))[0][:, T].tolist() for _ in range(5)] == STEPS
        thread.join()
    assert len(errors) == 40


def test_a_handler_that_asks_and_then_raises_leaves_the_pool_to_any_thread():
    def handler(number, frame):
        pool.get_attr("t")
        raise InterruptedError

    def hook(env):
        notify(env)
        time.sleep(0.2)

    notify = signal_caller(signal.SIGUSR1)
    with Pool(counters(1, 99, on_step=when(hook, t=2))) as pool, handling(signal.SIGUSR1, handler):
        pool.reset()
        pool.step(noop(1))
        with pytest.raises(InterruptedError):
            pool.step(noop(1))
        with ThreadPoolExecutor() as threads:
            assert threads.submit(pool.step, noop(1)).result().obs[0, T] == 3


def functions_in_a_thousand_steps(**options):
    """Returns the name of each of Stepwell's Python functions that a worker enters."""

    def count(env):
        env.entered = []
        sys.setprofile(lambda frame, event, _: env.entered.append((event, frame.f_code)))

    def counted(env):
        sys.setprofile(None)
        calls = [code for event, code in env.entered if event == "call"]
        return [code.co_qualname for code in calls if code.co_filename.startswith(OURS)]

    with Pool(counters(2, 9999), workers=1, **options) as pool:
        pool.reset()
        for _ in range(50):
            pool.step(noop(2))
        pool.map(count, env_ids=[0])
        for _ in range(1000):
            pool.step(noop(2))
        (names,) = pool.map(counted, env_ids=[0])
        assert pool.statistics().stepping > 0
    return names


@in_c
def test_a_worker_enters_no_function_of_ours_between_most_steps():
    # The general way takes nine for a step. Some here are samples, and on a busy machine sleeps.
    assert len(functions_in_a_thousand_steps()) < 5000


@in_c
def test_a_worker_with_features_leaves_c_only_for_those():
    names = functions_in_a_thousand_steps(on_failure="replay")
    assert names.count("Backup.save") == names.count("JournalColumns.write") == 1000
    assert names.count("Worker.handle") < 900  # On a busy machine, each sleep adds one.


def test_what_a_late_step_has_to_report_arrives_with_that_step(caplog):
    hooks = {
        "inform": lambda env: {"note": "text"} if env.t == 40 else {},
        "on_step": when(lambda env: logging.getLogger("sim").warning("at %d", env.t), t=50),
        "pay": lambda env: 1 / (60 - env.t),
    }
    with Pool(counters(2, 99, **hooks), workers=1) as pool:
        pool.reset()
        for t in range(1, 60):
            assert bool(pool.step(noop(2)).infos) == (t == 40)
            assert ("at 50" in caplog.text) == (t >= 50)
        with pytest.raises(ZeroDivisionError):
            pool.step(noop(2))
        pool.reset()
        assert [pool.step(noop(2)).obs[1, T] for _ in range(5)] == [1, 2, 3, 4, 5]
