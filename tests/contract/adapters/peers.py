"""Helpers for comparisons with the classes that Stepwell's replace."""

from contextlib import contextmanager

import pytest


@contextmanager
def forked(kind, env_fns, **arguments):
    """Builds a subclass of Gymnasium's `AsyncVectorEnv`, and ends it whatever state it is in."""
    envs = kind(env_fns, context="fork", **arguments)
    try:
        yield envs
    finally:
        envs.closed = True
        for process, pipe in zip(envs.processes, envs.parent_pipes, strict=True):
            process.kill()
            process.join()
            process.close()
            if pipe is not None:
                pipe.close()


def assert_caught_alike(mistake, ours, peer, words):
    """Demands that the type which `mistake(peer)` raises catches `mistake(ours)`."""
    with pytest.raises(Exception) as theirs:  # noqa: PT011
        mistake(peer)
    with pytest.raises(theirs.type, match=words):
        mistake(ours)
