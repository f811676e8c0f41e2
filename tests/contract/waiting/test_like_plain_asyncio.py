"""What is right under plain asyncio is right in a pool, or is an error."""

import asyncio
import atexit
import signal
import time
from contextlib import suppress
from functools import partial
from types import MappingProxyType

import pytest

from stepwell import EnvExitError, Pool, aio
from tests.support.envs import Counter
from tests.support.talk import at, talks


async def survive_a_failed_task_group(env):
    """On Python 3.11 this leaves the task's count of cancellations at 1."""

    async def fail():
        raise OSError

    with suppress(ExceptionGroup):
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())


async def await_what_is_cancelled(env):
    request = asyncio.ensure_future(asyncio.Event().wait())
    request.cancel()
    await request


async def cancel_own_task(env):
    asyncio.current_task().cancel()
    await asyncio.Event().wait()


@pytest.mark.parametrize("cancel", [await_what_is_cancelled, cancel_own_task])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_step_that_is_cancelled_from_within_is_a_failure(cancel, workers):
    hooks = {"on_reset": survive_a_failed_task_group, "on_step": at(cancel, index=1, t=2)}
    env_fns, _ = talks("tasks", 2, **hooks)
    with Pool(env_fns, workers=workers) as pool:
        pool.reset()
        pool.step(["a", "a"])
        with pytest.raises(EnvExitError, match="CancelledError"):
            pool.step(["b", "b"])
    with Pool(env_fns, workers=workers, on_failure="restart") as pool:
        pool.reset()
        pool.step(["a", "a"])
        assert pool.step(["b", "b"]).valid.tolist() == [True, False]


class Mirror:
    def reset(self, seed=None, options=None):
        return options["task"][0], {}

    def step(self, action):
        return action["task"][0], 0.0, False, False, {}

    def show(self, first, second):
        return first["task"][0], second["task"][0]


async def test_tasks_may_fill_one_dict_for_their_calls(transport):
    shared = {"task": [None]}

    async def user(task):
        async def filled(call):
            shared["task"][0] = task
            return await call

        async with pool.lease() as env:
            return [
                (await filled(env.reset(options=shared)))[0],
                (await filled(env.reset(options=MappingProxyType(shared))))[0],
                (await filled(env.step(shared)))[0],
                *await filled(env.call("show", shared, second=shared)),
                *(await filled(pool.broadcast("show", shared, second=shared)))[0],
            ]

    async with aio.Pool([Mirror] * 4, **transport) as pool:
        assert await asyncio.gather(*map(user, range(4))) == [[task] * 7 for task in range(4)]


def grade(answer):
    """Limits its time with an alarm, and counts any error as wrong, as maths graders do."""

    def give_up(number, frame):
        raise TimeoutError

    try:
        before = signal.signal(signal.SIGALRM, give_up)
        signal.setitimer(signal.ITIMER_REAL, 0.01 if answer == "endless" else 60)
        try:
            if answer == "endless":
                time.sleep(1e6)
            return float(answer == "4")
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)
    except BaseException:
        return 0.0


class Sum:
    def reset(self, seed=None):
        return "2 + 2", {}

    def step(self, answer):
        return "", grade(answer), False, False, {}


class AsyncSum(Sum):
    async def step(self, answer):
        return super().step(answer)


@pytest.mark.parametrize(
    "make", [Sum, AsyncSum, lambda: AsyncSum()], ids=["plain", "async", "found"]
)
async def test_a_grader_may_use_an_alarm(make):
    answers = ["4", "endless", "5", "4"]
    with Pool([make] * 4, workers=2) as pool:
        pool.reset()
        assert pool.step(answers).rewards.tolist() == [1, 0, 0, 1]
    async with aio.Pool([make], workers=1) as pool, pool.lease() as env:
        await env.reset()
        assert [(await env.step(answer))[1] for answer in answers] == [1, 0, 0, 1]


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (Sum, {"workers": 1, "threads": True}),
        (Sum, {"workers": 0, "threads": True}),
        (Sum, {"workers": 0}),
        (AsyncSum, {"workers": 0}),
    ],
)
async def test_an_alarm_off_the_main_thread_is_an_error(make, options):
    async with aio.Pool([make] * 2, **options) as pool, pool.lease() as env:
        await env.reset()
        with pytest.raises(RuntimeError, match=r"signal\.alarm.*without threads=True"):
            await env.step("4")


def test_an_alarm_on_the_thread_of_a_spare_is_an_error():
    make = partial(Counter, on_reset=lambda env: grade("4"))
    with Pool([make], workers=0, prefetch=1) as pool, pytest.raises(RuntimeError, match="alarm"):
        pool.reset()


def test_a_handler_for_another_signal_may_be_refused():
    def try_a_handler(env):
        with suppress(ValueError):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    env_fns, options = talks("threads", 1, on_step=try_a_handler)
    with Pool(env_fns, workers=0, **options) as pool:
        pool.reset()
        assert pool.step(["a"]).valid.all()


def test_a_worker_whose_loop_is_blocked_still_runs_its_exit_handlers(tmp_path):
    def block(env):
        atexit.register((tmp_path / "exited").touch)
        (tmp_path / "blocked").touch()
        time.sleep(1e6)

    pool = Pool(talks("tasks", 1, on_step=block)[0], workers=1)
    pool.reset()
    pool.send(["a"])
    while not (tmp_path / "blocked").exists():
        time.sleep(0.01)
    pool.close(timeout=0)
    assert (tmp_path / "exited").exists()
