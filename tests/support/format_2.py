"""The run from which the fixtures of format 2 were made. Its arithmetic is exact everywhere."""

from contextlib import contextmanager

from gymnasium import wrappers

from stepwell import Pool
from tests.support.envs import Counter
from tests.support.runs import SENSITIVE
from tests.support.stateful import Curriculum


def refuse_four(env):
    if env.actions[-1] == 4:
        raise OverflowError("four is too many")


def make():
    env = Counter(0, 5, on_step=refuse_four, **SENSITIVE)
    return Curriculum(wrappers.RecordEpisodeStatistics(env), raise_every=1)


@contextmanager
def running(**options):
    """Environment 1 has a setting in mid-episode, and environment 2 a snapshot's episode."""
    with Pool([make] * 3, workers=0, journal=True, carry="lifetime", **options) as pool:
        pool.reset(seed=0)
        for step in range(14):
            pool.step([step % 4, 1, 2])
        pool.set_attr("bonus", 0.5, env_ids=[1])
        pool.load_snapshot(pool.snapshot(0), [2])
        yield pool


def go_on(pool, env_ids):
    batches = [pool.step([3] * len(env_ids), env_ids) for _ in range(9)]
    return [(batch.obs, batch.rewards, batch.terminated) for batch in batches]
