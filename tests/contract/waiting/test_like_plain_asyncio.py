"""What is right under plain asyncio is right in a pool, or is an error."""

import asyncio
from contextlib import suppress
from types import MappingProxyType

import pytest

from stepwell import EnvExitError, Pool, aio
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
