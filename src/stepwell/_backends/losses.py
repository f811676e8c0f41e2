"""Finds out whether a worker has died or hung, and words the error."""

from stepwell._backends.base import Death, RunningWorker
from stepwell._errors import EnvTimeoutError, WorkerDiedError, name_environments
from stepwell._protocol.deadlines import Deadlines, Stage
from stepwell._protocol.replies import Failure
from stepwell._protocol.status import Activity


def inspect(
    worker: RunningWorker, awaited: int, block: range, deadlines: Deadlines, now: float
) -> Failure | None:
    """Return a failure if a worker that owes reply `awaited` has died or hung, else `None`."""
    if death := worker.death():
        return died(block, worker.status.activity(), death)
    activity, seconds = worker.current_call(awaited, now)
    if deadlines.passed(activity.stage if activity else None, seconds):
        return timed_out(block, activity, deadlines, worker.stack())
    return None


def died(
    block: range,
    activity: Activity | None,
    death: Death,
    otherwise: str = "while no environment was running",
) -> Failure:
    """Return the failure for a worker's death, blaming the environment that was running."""
    when = f"during {describe(block, activity)}" if activity else otherwise
    message = f"the worker of {name_environments(block)} {death.how} {when}"
    error = WorkerDiedError(_with_stack(f"{message}{death.hint}", "It was at", death.stack))
    error.exitcode = death.exitcode
    return _failure(error, block, activity)


def describe(block: range, activity: Activity) -> str:
    """Return words for an activity, such as "the step of environment 3"."""
    if activity.stage is Stage.EXIT:
        return f"the last threads, exit handlers and processes of {name_environments(block)}"
    if activity.stage is Stage.POLICY:
        return "a call of the policy"
    if activity.stage is Stage.WAIT:
        return "the wait before a restart"
    return f"the {activity.stage} of environment {block[activity.row]}"


def timed_out(block: range, activity: Activity | None, deadlines: Deadlines, stack: str) -> Failure:
    """Return the failure for a worker that has missed a deadline."""
    if activity:
        limit = f"{deadlines.option_for(activity.stage)}={deadlines.limit(activity.stage):g}"
        message = f"{describe(block, activity)} outlasted {limit}"
    else:
        message = f"the worker of {name_environments(block)} stopped responding between calls"
    error = EnvTimeoutError(_with_stack(message, "It was stuck at", stack))
    return _failure(error, block, activity)


def was_in_policy(error: BaseException) -> bool:
    """Return whether an error is of a worker that died or hung during a call of the policy."""
    return getattr(error, "_stage", None) is Stage.POLICY


def _with_stack(message: str, lead: str, stack: str) -> str:
    return f"{message}\n{lead} (most recent call last):\n{stack}" if stack else message


def _failure(
    error: WorkerDiedError | EnvTimeoutError, block: range, activity: Activity | None
) -> Failure:
    """Wrap an error in a `Failure`, and give both the id of the environment that was running."""
    is_blameless = activity is None or activity.stage.runs_no_environment
    error.env_id = block[activity.row] if activity and not is_blameless else None
    error._stage = activity.stage if activity else None  # type: ignore[union-attr]
    return Failure(error.env_id, activity.stage if activity else None, error)
