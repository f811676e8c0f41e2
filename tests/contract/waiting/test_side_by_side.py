"""Environments on threads and as tasks. The other contract tests run with `threads=True` too."""

import asyncio
import os
import random
import threading
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation, RecordEpisodeStatistics, TimeLimit

import stepwell
from stepwell import Pool
from tests.support.compare import assert_identical
from tests.support.envs import Counter, counters, log_to, noop, sample_observation, staggered
from tests.support.reference import assert_matches_sync, assert_same_run, tour
from tests.support.scripts import run_python
from tests.support.talk import AsyncTalk, Talk, alone, at, pause, row_of, talks, until

TWO = {"workers": 2}
WORDS = [f"wört {t} 🙂" for t in range(9)]
UNEVEN = {name: lambda env: pause(env, (7 - env.index) / 2000) for name in ("on_reset", "on_step")}


def expected(count=6):
    return [alone(index, 5 + index, WORDS) for index in range(count)]


def test_lock_step_equals_a_plain_loop(kind):
    env_fns, options = talks(kind, 6, **UNEVEN)
    with Pool(env_fns, **options, **TWO) as pool:
        first = pool.reset(seed=5)
        batches = [pool.step([word] * 6) for word in WORDS]
    for row, results in enumerate(expected()):
        assert (first.obs[row], first.info_list[row]) == results[0]
        assert [row_of(batch, row) for batch in batches] == results[1:]


def test_first_ready_stepping_equals_a_plain_loop(kind):
    env_fns, options = talks(kind, 6, **UNEVEN)
    seen = [[] for _ in env_fns]
    with Pool(env_fns, **options, **TWO) as pool:
        pool.reset(seed=5)
        pool.send([WORDS[0]] * 6)
        while pool.in_flight:
            batch = pool.recv(min_envs=1)
            for row, env_id in enumerate(batch.env_ids):
                seen[env_id].append(row_of(batch, row))
                if len(seen[env_id]) < len(WORDS):
                    pool.send([WORDS[len(seen[env_id])]], [env_id])
    assert seen == [results[1:] for results in expected()]


@pytest.mark.parametrize("policy_in", ["workers", "caller"])
def test_a_rollout_equals_a_plain_loop(kind, policy_in):
    def policy(obs, env_ids, episode_start, inputs):
        return [WORDS[t] for t in inputs]

    env_fns, options = talks(kind, 6, **UNEVEN)
    inputs = np.repeat(np.arange(len(WORDS))[:, None], 6, axis=1)
    with Pool(env_fns, **options, **TWO) as pool:
        pool.reset(seed=5)
        rollout = pool.collect(policy, len(WORDS), inputs=inputs, policy_in=policy_in)
    for row, results in enumerate(expected()):
        assert [row_of(batch, row) for batch in rollout] == results[1:]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_slow_environment_holds_up_no_other(kind, workers, tmp_path):
    env_fns, options = talks(kind, 3, on_step=at(until(tmp_path / "go"), index=0))
    with Pool(env_fns, workers=workers, **options) as pool:
        pool.reset()
        pool.send(["a", "b", "c"])
        assert pool.recv(min_envs=2).env_ids.tolist() == [1, 2]
        assert pool.step(["d"], [1]).terminated.tolist() == [False]
        assert pool.call("grade", [10], env_ids=[1, 2]) == (20, 10)
        (tmp_path / "go").touch()
        assert pool.recv().obs[0].startswith("a →")


def test_work_that_is_sent_starts_while_the_caller_is_away(kind, tmp_path):
    def on_step(env):
        (tmp_path / str(env.index)).touch()
        return until(tmp_path / "go")(env)

    env_fns, options = talks(kind, 3, on_step=on_step)
    with Pool(env_fns, workers=1, **options) as pool:
        pool.reset()
        for env_id in range(3):
            pool.send(["a"], [env_id])
            until(tmp_path / str(env_id))(None)
        (tmp_path / "go").touch()
        assert len(pool.recv()) == 3


def test_an_environment_is_used_from_the_thread_that_built_it(kind, tmp_path):
    log = log_to(tmp_path / "log", lambda env: (len(env.threads), os.getpid(), *env.threads))
    env_fns, options = talks(kind, 6, on_close=log)
    with Pool(env_fns, **options, **TWO) as pool:
        pool.reset()
        pool.step_many([["a"] * 6] * 5)
        pool.map(lambda env: env.hook(None))
        assert pool.worker_of.tolist() == [0, 0, 0, 1, 1, 1]
    lines = (tmp_path / "log").read_text().splitlines()
    assert [line[:3] for line in lines] == ["(1,"] * 6
    assert len(set(lines)) == (6 if kind == "threads" else 2)


def test_large_and_odd_values_arrive_whole(kind):
    text = "long 文本 \0\n\r\ud800 🙂" * 100_000
    image = np.random.default_rng(0).integers(256, size=(1024, 1024, 3), dtype=np.uint8)
    action = {"text": text, "calls": [{"image": image, "id": (1, None)}]}
    env_fns, options = talks(kind, 6)
    with Pool(env_fns, **options, **TWO) as pool:
        pool.reset()
        assert all(obs.startswith(f"{text} →") for obs in pool.step([text] * 6).obs)
        for info in pool.step([action] * 6).info_list:
            assert_identical(info["said"], {"text": action, "turns": [2]})


def test_megabyte_arrays_arrive_whole():
    space = gymnasium.spaces.Box(0, 255, (1024, 1024), np.uint8)
    env_fns = counters(4, observation_space=space, observe=sample_observation)
    with stepwell.AsyncVectorEnv(env_fns, threads=True, **TWO) as envs:
        assert_same_run(envs, SyncVectorEnv(env_fns), tour(4, 1))


def test_many_rows_that_arrive_together_each_reach_their_place(mode):
    env_fns = staggered(60, inform=lambda env: {"t": env.t})
    assert assert_matches_sync(env_fns, tour(60, 4), mode, {"threads": True, **TWO})


class AsyncCounter(Counter):
    async def reset(self, **kwargs):
        await asyncio.sleep(0)
        return super().reset(**kwargs)

    async def step(self, action):
        await asyncio.sleep(0)
        return super().step(action)


class AsyncBonus(gymnasium.Wrapper):
    async def step(self, action):
        obs, reward, *rest = await self.env.step(action)
        return obs, reward + 1, *rest


@pytest.mark.parametrize("options", [TWO, {"workers": 0}, {"threads": True, **TWO}], ids=str)
def test_gymnasium_wrappers_work_around_an_async_environment(mode, options):
    def wrapped(env):
        return NormalizeObservation(TimeLimit(env, 3))

    def plain(index):
        return wrapped(
            gymnasium.wrappers.TransformReward(Counter(index, 2 + index), lambda r: r + 1)
        )

    env_fns = [lambda i=i: wrapped(AsyncBonus(AsyncCounter(i, 2 + i))) for i in range(4)]
    reference = SyncVectorEnv([partial(plain, i) for i in range(4)], autoreset_mode=mode)
    with stepwell.AsyncVectorEnv(env_fns, autoreset_mode=mode, **options) as envs:
        assert assert_same_run(envs, reference, tour(4))


def test_an_async_environment_can_be_made_by_its_id():
    spec = gymnasium.envs.registration.EnvSpec("AsyncCounter-v0", AsyncCounter, max_episode_steps=2)
    with Pool([lambda: RecordEpisodeStatistics(gymnasium.make(spec))] * 2, **TWO) as pool:
        pool.reset()
        pool.step(noop(2))
        assert pool.step(noop(2)).infos["episode"]["l"].tolist() == [2, 2]


async def async_factory():
    await asyncio.sleep(0)
    return AsyncTalk()


@pytest.mark.parametrize(
    "factory",
    [
        async_factory,
        lambda: async_factory(),
        lambda: AsyncTalk(on_init=lambda env: asyncio.get_running_loop()),
    ],
    ids=["async", "gives a coroutine", "needs a loop"],
)
def test_a_factory_may_need_the_event_loop(factory):
    with Pool([factory] * 3, **TWO) as pool:
        assert pool.reset(seed=[5] * 3).obs == (alone(0, 5, [])[0][0],) * 3


def test_an_async_environment_keeps_its_task_and_its_own_timeouts():
    async def note(env):
        env.tasks = {*getattr(env, "tasks", ()), id(asyncio.current_task())}
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.001):
                await asyncio.sleep(60)

    with Pool(talks("tasks", on_reset=note, on_step=note)[0], **TWO) as pool:
        pool.reset()
        assert pool.step(["a"] * 4).valid.all()
        assert [len(tasks) for tasks in pool.get_attr("tasks")] == [1] * 4


def test_calls_in_to_thread_do_not_wait_for_each_other():
    barrier = threading.Barrier(40)
    env_fns, _ = talks("tasks", 40, on_reset=lambda env: asyncio.to_thread(barrier.wait, 20))
    with Pool(env_fns, workers=0) as pool:
        assert len(pool.reset()) == 40


def test_an_async_close_of_a_plain_environment_is_run(tmp_path):
    class Plain(Talk):
        async def close(self):
            await asyncio.to_thread((tmp_path / "closed").touch)

    Pool([Plain], threads=True, **TWO).close()
    assert (tmp_path / "closed").exists()


def test_a_function_of_random_that_a_script_imports_follows_the_seed(tmp_path):
    program = """
import random, numpy, stepwell
from random import randint, random as uniform
from numpy.random import rand

class Dice:
    def reset(self, seed):
        random.seed(seed), numpy.random.seed(seed)
        return (randint(0, 999), uniform(), rand()), {}

    step = None

for options in {"threads": True, "workers": 1}, {"workers": 3}:
    with stepwell.Pool([Dice] * 3, **options) as pool:
        print(pool.reset(seed=0).obs == tuple(Dice().reset(seed)[0] for seed in range(3)))
"""
    assert run_python("-c", program, cwd=tmp_path) == ["True", "True"]


def test_every_instance_is_closed_even_one_that_only_showed_it_is_async(tmp_path):
    hooks = {f"on_{it}": log_to(tmp_path / it, lambda env: "") for it in ("init", "close")}
    Pool([lambda: AsyncTalk(**hooks)] * 4, **TWO).close()
    assert (tmp_path / "init").read_text() == (tmp_path / "close").read_text() == "\n" * 6


def test_a_checkpoint_and_a_snapshot_bring_back_text_episodes(kind, tmp_path):
    env_fns, options = talks(kind, 6)
    with Pool(env_fns, journal=True, **options, **TWO) as pool:
        pool.reset(seed=5)
        pool.step([WORDS[0]] * 6)
        pool.save(tmp_path / "run")
        snapshot = pool.snapshot(2)
    with Pool(env_fns, journal=True, **options, **TWO) as pool:
        pool.restore(tmp_path / "run")
        batch = pool.step([WORDS[1]] * 6)
        assert [row_of(batch, row) for row in range(6)] == [it[2] for it in expected()]
        pool.load_snapshot(snapshot, [5])
        assert row_of(pool.step([WORDS[1]], [5]), 0) == expected()[2][2]


def test_global_generators_give_what_a_process_for_each_would():
    def run(**options):
        env_fns = counters(3, pay=lambda env: random.random() + np.random.rand())
        with Pool(env_fns, **options) as pool:
            pool.reset(seed=1)
            return pool.step_many([noop(3)] * 6).rewards

    assert_identical(run(workers=1, threads=True), run(workers=3))


def test_an_environment_needs_no_options_close_or_spaces():
    class Least:
        def reset(self, seed=None):
            return {"seed": seed}, {}

        def step(self, action):
            return [action], 1, True, False, {}

    with stepwell.AsyncVectorEnv([Least] * 2, **TWO) as envs:
        assert envs.reset(seed=3)[0] == ({"seed": 3}, {"seed": 4})
        assert envs.step([None, {"a": 1}])[0] == ([None], [{"a": 1}])
        with pytest.raises(TypeError, match="declares no space"):
            envs.single_action_space.sample()


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (partial(Pool, [AsyncTalk, Talk], **TWO), TypeError, "would block the event loop"),
        (partial(Pool, [AsyncTalk], prefetch=1, **TWO), ValueError, "prefetch can't be used"),
        (partial(stepwell.SyncVectorEnv, [AsyncTalk]), ValueError, "use AsyncVectorEnv"),
        (partial(stepwell.SyncVectorEnv, [Talk], threads=True), ValueError, "use AsyncVectorEnv"),
    ],
)
def test_what_can_not_run_side_by_side_is_refused(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_no_thread_is_left_in_the_calling_process(kind):
    before = set(threading.enumerate())
    env_fns, options = talks(kind)
    with Pool(env_fns, workers=0, **options) as pool:
        pool.reset()
        started = set(threading.enumerate()) - before
    for thread in started:
        thread.join(10)
    assert started
    assert not any(thread.is_alive() for thread in started)
