"""State that belongs to a process and not to an environment, as simulators and drivers keep."""

import functools
import sys
from contextlib import contextmanager
from types import SimpleNamespace

from tests.support.envs import Counter

level = None


@contextmanager
def cannot_fork():
    """Makes this process seem to have started JAX, which no fork survives."""
    name = "jax._src.xla_bridge"
    sys.modules[name] = SimpleNamespace(backends_are_initialized=lambda: True)
    try:
        yield
    finally:
        del sys.modules[name]


def load_level(env):
    global level
    level = env.index


def report_level(env):
    return {"level": level}


@functools.cache
def only_instance():
    return Counter()
