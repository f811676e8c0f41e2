"""Words the errors for a worker that died or hung."""

from stepwell._errors import EnvTimeoutError, WorkerDiedError
from stepwell._pool.selection import name_environments
from stepwell._shard.messages import Failure
from stepwell._shard.progress import Activity
from stepwell._supervisor.deadlines import Deadlines
from stepwell._transport.base import Death


def died(block: range, activity: Activity | None, death: Death) -> Failure:
    when = "while no environment was running"
    if activity:
        when = f"during the {activity.stage} of environment {block[activity.row]}"
    message = f"the worker of {name_environments(block)} {death.how} {when}"
    error = WorkerDiedError(_with_stack(f"{message}{death.hint}", "It was at", death.stack))
    error.exitcode = death.exitcode
    return _failure(error, block, activity)


def timed_out(block: range, activity: Activity | None, deadlines: Deadlines, stack: str) -> Failure:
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
