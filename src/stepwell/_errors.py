"""The errors and warnings that are Stepwell's own, its log, and how they name environments."""

import logging
from collections.abc import Iterable

log = logging.getLogger("stepwell")


class WorkerDiedError(RuntimeError):
    """A process that held environments ended without being asked to.

    Attributes:
        env_id: The environment that was running, or `None` if none was.
        exitcode: The process's exit status; the negated signal number if a signal ended it.
    """

    __module__ = "stepwell"

    env_id: int | None = None
    exitcode: int | None = None


class EnvTimeoutError(RuntimeError):
    """One call of one environment outlasted `step_timeout` or `reset_timeout`.

    It is no `TimeoutError` on purpose: that one means "not ready yet", and callers retry on it.

    Attributes:
        env_id: The environment that was stuck.
    """

    __module__ = "stepwell"

    env_id: int | None = None


class ReplayError(RuntimeError):
    """Some environments of a checkpoint could not be brought back. The others have been.

    Attributes:
        reasons: By environment, why not. Each must be reset before it is stepped.
    """

    __module__ = "stepwell"

    reasons: dict[int, str]


class PackingWarning(UserWarning):
    """Environments that share a worker would be better off with a process each."""

    __module__ = "stepwell"


def name_environments(env_ids: Iterable[int]) -> str:
    ids = sorted(env_ids)
    if len(ids) == 1:
        return f"environment {ids[0]}"
    if len(ids) > 2 and ids[-1] - ids[0] == len(ids) - 1:
        return f"environments {ids[0]} to {ids[-1]}"
    listed = ", ".join(map(str, ids[:8]))
    return f"environments {listed}" + (f" and {len(ids) - 8} more" if len(ids) > 8 else "")
