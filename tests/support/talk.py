"""An environment that speaks text and has no spaces, in a plain form and an async one."""

import asyncio
import inspect
import random
import threading
import weakref
from functools import partial

import numpy as np

KINDS = "threads", "tasks"
ALIVE = weakref.WeakSet()
"""For a test to note instances in, in whichever process."""


class Talk:
    """Repeats its action with a word drawn from `random`, which a seeded reset seeds.

    An episode lasts `2 + index % 3` steps. Hooks take the environment, as those of `Counter` do.
    """

    def __init__(self, index=0, *, on_init=None, on_reset=None, on_step=None, on_close=None):
        self.index, self.episode, self.t, self.level = index, -1, 0, 0
        self.on_reset, self.on_step, self.on_close = on_reset, on_step, on_close
        self.threads = {threading.get_ident()}
        self.hook(on_init)

    def reset(self, seed=None, options=None):
        self.begin(seed, options)
        self.hook(self.on_reset)
        return self.first()

    def step(self, action):
        self.t, self.action = self.t + 1, action
        self.hook(self.on_step)
        return self.result()

    def grade(self, scale=1):
        return scale * self.t

    def set_level(self, level):
        self.level = level

    def close(self):
        self.hook(self.on_close)

    def hook(self, hook):
        self.threads.add(threading.get_ident())
        return hook and hook(self)

    def begin(self, seed, options):
        self.episode, self.t, self.seed, self.task = self.episode + 1, 0, seed, options
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)

    def first(self):
        self.secret = random.randrange(10**6), int(np.random.randint(10**6))
        return f"题 {self.secret} {self.task}", {"task": {"secret": [*self.secret], "of": None}}

    def result(self):
        info = {"said": {"text": self.action, "turns": [self.t]}, "level": self.level}
        ended = self.t >= 2 + self.index % 3
        return f"{self.action} → {self.secret} {self.t}", self.t / 4, ended, False, info


class AsyncTalk(Talk):
    """The same, with hooks that may be async too."""

    async def reset(self, seed=None, options=None):
        self.begin(seed, options)
        await self.awaited(self.on_reset)
        return self.first()

    async def step(self, action):
        self.t, self.action = self.t + 1, action
        await self.awaited(self.on_step)
        return self.result()

    async def grade(self, scale=1):
        await asyncio.sleep(0)
        return scale * self.t

    async def close(self):
        await self.awaited(self.on_close)

    async def awaited(self, hook):
        await asyncio.sleep(0)
        if inspect.isawaitable(result := self.hook(hook)):
            await result


def talks(kind, count=4, **hooks):
    """Returns factories, and the options that run them side by side."""
    kind_of_env, options = (Talk, {"threads": True}) if kind == "threads" else (AsyncTalk, {})
    return [partial(kind_of_env, index, **hooks) for index in range(count)], options


def pause(env, seconds):
    """Waits in the way of the environment's kind. A hook must return the result."""
    if isinstance(env, AsyncTalk):
        return asyncio.sleep(seconds)
    threading.Event().wait(seconds)
    return None


def until(path):
    """A hook that waits, in the way of the environment's kind, until the test creates `path`."""

    async def wait():
        while not path.exists():
            await asyncio.sleep(0.002)

    def hook(env):
        if isinstance(env, AsyncTalk):
            return wait()
        while not path.exists():
            pause(env, 0.002)
        return None

    return hook


def at(hook, first_time=None, **state):
    """A hook that gives `hook` its turn in this state, and with a path only the first time."""

    def guarded(env):
        if any(getattr(env, name) != value for name, value in state.items()):
            return None
        if first_time:
            if first_time.exists():
                return None
            first_time.touch()
        return hook(env)

    return guarded


def alone(index, seed, actions, options=None):
    """Returns the results of a plain loop over one environment, with next-step autoreset."""
    env, ended = Talk(index), False
    results = [env.reset(seed, options)]
    for action in actions:
        if ended:
            obs, info = env.reset()
            results.append((obs, 0.0, False, False, info))
        else:
            results.append(env.step(action))
        ended = results[-1][2]
    return results


def row_of(batch, row):
    flags = batch.terminated[row].item(), batch.truncated[row].item()
    return batch.obs[row], batch.rewards[row].item(), *flags, batch.info_list[row]
