"""Finds out whether a worker has died or hung, and words the error."""

from stepwell._errors import EnvTimeoutError, WorkerDiedError, name_environments
from stepwell._shard.messages import Failure
from stepwell._shard.progress import Activity
from stepwell._supervisor.deadlines import Deadlines
from stepwell._transport.base import Death, Worker


def inspect(
    worker: Worker, awaited: int, block: range, deadlines: Deadlines, now: float
) -> Failure | None:
    """For a worker that has yet to answer the request numbered `awaited`."""
    if death := worker.death():
        return died(block, worker.progress.activity(), death)
    activity, seconds = worker.current_call(awaited, now)
    if deadlines.passed(activity.stage if activity else None, seconds):
        return _timed_out(block, activity, deadlines, worker.stack())
    return None


def died(block: range, activity: Activity | None, death: Death) -> Failure:
    when = "while no environment was running"
    if activity:
        when = f"during the {activity.stage} of environment {block[activity.row]}"
    message = f"the worker of {name_environments(block)} {death.how} {when}"
    error = WorkerDiedError(_with_stack(f"{message}{death.hint}", "It was at", death.stack))
    error.exitcode = death.exitcode
    return _failure(error, block, activity)


def _timed_out(
    block: range, activity: Activity | None, deadlines: Deadlines, stack: str
) -> Failure:
    if activity:
        limit = f"{deadlines.option_for(activity.stage)}={deadlines.limit(activity.stage):g}"
        message = f"the {activity.stage} of environment {block[activity.row]} outlasted {limit}"
    else:
        message = f"the worker of {name_environments(block)} stopped responding between calls"
    error = EnvTimeoutError(_with_stack(message, "It was stuck at", stack))
    return _failure(error, block, activity)


def _with_stack(message: str, lead: str, stack: str) -> str:
    return f"{message}\n{lead} (most recent call last):\n{stack}" if stack else message


def _failure(
    error: WorkerDiedError | EnvTimeoutError, block: range, activity: Activity | None
) -> Failure:
    error.env_id = block[activity.row] if activity else None
    return Failure(error.env_id, activity.stage if activity else None, error)
