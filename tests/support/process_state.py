"""State that belongs to a process and not to an environment, as simulators and drivers keep."""

import functools
import os

from tests.support.envs import Counter

driver_owner = None
level = None


def use_driver(env=None):
    """Like CUDA, belongs to the process that first used it and refuses a forked copy."""
    global driver_owner
    driver_owner = driver_owner or os.getpid()
    if driver_owner != os.getpid():
        raise RuntimeError("the driver was initialised in another process")


def load_level(env):
    global level
    level = env.index


def report_level(env):
    return {"level": level}


@functools.cache
def only_instance():
    return Counter()
