"""Closes every environment once and ends the workers, in bounded time."""

import math
import os
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from stepwell._backends import losses
from stepwell._backends.handle import Future
from stepwell._errors import log, name_environments
from stepwell._protocol.commands import Close, Run
from stepwell._protocol.deadlines import Stage, Stopwatch
from stepwell._protocol.shutdown import CLOSING_STAGES, GRACE, ShutdownAction, ShutdownPolicy

if TYPE_CHECKING:
    from stepwell._pool.worker_group import WorkerGroup

_TICK = 0.02
_LONGEST_TICK = 0.5  # A longer one means that the job was suspended.


def shut_down(group: "WorkerGroup", patience: float | None = None) -> list[BaseException]:
    """Close a pool, and return the errors. `patience` bounds the wait for running calls."""
    if os.getpid() != group.owner or not group.background.stop(partial(shut_down_quietly, group)):
        return []
    try:
        if group.plan:
            group.plan.close()
        return end_workers(group, patience)
    finally:
        group.backend.close()
        group.partition.release_table()
        group.states.release_table()


def end_workers(group: "WorkerGroup", patience: float | None) -> list[BaseException]:
    """Close the environments and end their workers, and return the errors of closing."""
    if not group.subworkers:
        return _end_handles(group, patience)
    try:
        errors = _end_handles(group, patience)
    except BaseException:
        group.leave_subworkers()
        while group.handles:
            group.handles.pop().worker.terminate(0)
        raise
    group.leave_subworkers()
    return errors + _end_handles(group, None)


def _end_handles(group: "WorkerGroup", patience: float | None) -> list[BaseException]:
    futures: dict[int, Future] = {}
    try:
        for index, handle in enumerate(group.handles):
            if not handle.ended and not handle.worker.death():
                if any([isinstance(future.command, Run) for future in handle.unanswered]):
                    handle.worker.stop_rollouts()
                futures[index] = group.future(index, Close())
                handle.submit(futures[index])
        _wait_for_closing(group, futures, math.inf if patience is None else patience)
    except KeyboardInterrupt:
        for index in futures:
            if group.handles[index].busy:
                _report_kill(group, index, "closing was interrupted")
        raise
    finally:
        deadline = monotonic() + GRACE
        for index, handle in enumerate(group.handles):
            closed = index in futures and futures[index].done
            handle.worker.terminate(max(deadline - monotonic(), 0) if closed else 0)
        group.handles.clear()
    return [future.error for future in futures.values() if future.error]


def shut_down_quietly(group: "WorkerGroup") -> None:
    log_all(shut_down(group))


def log_all(errors: list[BaseException]) -> None:
    for error in errors:
        log.warning("An environment failed to close: %r", error)


def _wait_for_closing(group: "WorkerGroup", futures: dict[int, Future], patience: float) -> None:
    policies = {index: ShutdownPolicy(group.config.deadlines, patience) for index in futures}
    stopwatch, announced = Stopwatch(_LONGEST_TICK), False
    while True:
        elapsed = stopwatch.look("closing", monotonic())
        for index in futures:
            if group.handles[index].busy:
                _hurry(group, index, policies[index], futures[index], elapsed)
        busy = [index for index in futures if group.handles[index].busy]
        if not busy:
            return
        if elapsed > GRACE and not announced:
            announced = _announce_wait(group, busy)
        group.guard.run_handlers()
        group.sleep(_TICK)


def _hurry(
    group: "WorkerGroup", index: int, policy: ShutdownPolicy, future: Future, elapsed: float
) -> None:
    handle, block = group.handles[index], group.partition.blocks[index]
    death = handle.worker.death()
    handle.worker.pass_notices(group.backend.listener)
    handle.collect()
    if not handle.busy:
        return
    activity = handle.worker.status.activity()
    if death:
        if list(handle.unanswered) == [future] and activity:
            future.error = losses.died(block, activity, death).error
        handle.ended = True
        return
    action = policy.decide((handle.answered, activity), activity and activity.stage, elapsed)
    if action is ShutdownAction.INTERRUPT:
        if activity and activity.stage in CLOSING_STAGES:
            culprit = f"Environment {block[activity.row]}"
            if activity.stage is Stage.EXIT:
                culprit = f"A thread, exit handler or process of {name_environments(block)}"
            log.warning(
                "%s is holding up close() beyond %s, and is interrupted at:\n%s",
                *(culprit, _limit(group, elapsed), handle.worker.stack()),
            )
        handle.worker.interrupt()
    elif action is ShutdownAction.KILL:
        closing = activity and activity.stage in CLOSING_STAGES
        reason = f"{_limit(group, elapsed)} has passed" if closing else "it does not respond"
        _report_kill(group, index, reason)
        handle.ended = True


def _announce_wait(group: "WorkerGroup", busy: list[int]) -> bool:
    """Log what closing is waiting for, and return whether there was anything to name."""
    for index in busy:
        activity = group.handles[index].worker.status.activity()
        if activity and activity.stage in CLOSING_STAGES:
            what = losses.describe(group.partition.blocks[index], activity)
            others = f", and for {len(busy) - 1} more of the workers" * (len(busy) > 1)
            limit = group.config.deadlines.close_timeout
            allowed = "no limit" if limit is None else f"close_timeout={limit:g}"
            log.warning("close() is waiting for %s%s (%s; Ctrl-C ends it).", what, others, allowed)
            return True
    return False


def _report_kill(group: "WorkerGroup", index: int, reason: str) -> None:
    named = name_environments(group.partition.blocks[index])
    what = f"The worker of {named} is killed"
    if group.subworkers:
        what = (
            f"The {'thread' if group.config.subworkers == 'threads' else 'task'} of {named} is left"
        )
    log.warning("%s before it has finished closing: %s.", what, reason)


def _limit(group: "WorkerGroup", elapsed: float) -> str:
    deadlines = group.config.deadlines
    if deadlines.close_timeout is not None and elapsed > deadlines.close_timeout:
        return f"close_timeout={deadlines.close_timeout:g}"
    return f"reset_timeout={deadlines.reset_timeout or math.inf:g}"
