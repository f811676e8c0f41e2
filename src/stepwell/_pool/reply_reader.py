"""Passes the results and events in workers' replies to the parts of a pool that they concern."""

from typing import TYPE_CHECKING, Any

from stepwell._backends.base import CUT_SHORT
from stepwell._backends.handle import Future
from stepwell._pool.rollouts.future import RolloutFuture
from stepwell._protocol.commands import Reset, Restore
from stepwell._protocol.failures import FailureAction
from stepwell._protocol.replies import (
    CarriedState,
    Event,
    Failure,
    InfoLayout,
    InitialState,
    NeedsEventLoop,
    NextActions,
    NotCarried,
    Notices,
    Replayed,
    Reply,
    RunStopped,
    SharingProblem,
)

if TYPE_CHECKING:
    from stepwell._pool.worker_group import WorkerGroup


class ReplyReader:
    """Reads the replies of one group's workers.

    Attributes:
        needs_loop: Whether an environment has turned out to be async.
        problem: Why each environment needs a worker, if one has found that as it built them.
    """

    def __init__(self, group: "WorkerGroup") -> None:
        self.needs_loop = False
        self.problem: SharingProblem | None = None
        self._group = group

    def read(self, future: Future, message: Any) -> bool:
        """Take in the reply to a command, and return whether that is a rollout that goes on."""
        if message is CUT_SHORT:
            return False
        if self._group.states.journals:
            self._group.states.journals.note(future)
        if type(future) is RolloutFuture:
            self.read_partial_replies(future, self._group.handles[future.part.worker].answered - 1)
        if not message:
            return False
        self._decode(future, message)
        self._group.states.update(future)
        if type(future) is RolloutFuture:
            future.update(self._group.states)
            if future.goes_on and not future.error:
                future.go_on()
                return True
        elif type(future.command) is Reset and not future.error:
            self._group.failures.never_reset.difference_update(future.part.env_ids)
        return False

    def _decode(self, future: Future, message: Any) -> None:
        """Give a future the result in a message, and act on the events."""
        try:
            reply = self._group.backend.decode(message)
        except Exception as error:
            error.add_note("The caller could not unpickle a worker's result.")
            reply = Reply(None, [Failure(None, None, error)])
        future.take(reply.result)
        for event in reply.events:
            self._on_event(future, event)

    def read_partial_replies(self, future: RolloutFuture, number: int) -> None:
        """Read the segments that a worker has left for its command `number`."""
        for message in self._group.handles[future.part.worker].worker.partial_replies(number):
            self._decode(future, message)

    def _on_event(self, future: Future, event: Event) -> None:
        match event:
            case InfoLayout(fields):
                self._group.states.records.learn(fields)
            case CarriedState(env_id, update):
                self._group.states.histories[env_id].update_carried(update)
            case InitialState(env_id, initial, missing):
                self._group.states.histories[env_id].carried = initial
                self._group.carry_log.note_built(env_id, initial, missing)
            case NotCarried(env_id, label, reason):
                self._group.carry_log.warn_once(
                    label, f"In environment {env_id}, {label} is not carried: it {reason}."
                )
            case Failure():
                lost = future.part.env_ids if event.env_id is None else [event.env_id]
                restarted = lost if event.action is FailureAction.RESTART else []
                error = self._group.failures.record(event, lost, restarted)
                future.error = future.error or error
                if error and event.streak:
                    self._group.states.require_reset(lost, error)
            case Replayed(env_id, obstacle):
                if isinstance(future.command, Restore) and future.command.is_saved and obstacle:
                    self._group.states.unrestored[env_id] = obstacle
                else:
                    self._group.failures.record_replay(event)
            case RunStopped() | NextActions() if type(future) is RolloutFuture:
                future.note(event)
            case RunStopped(cause):
                self._on_event(future, Failure(None, None, cause))
            case Notices(overflow):
                self._group.handles[future.part.worker].worker.pass_notices(
                    self._group.backend.listener
                )
                for notice in overflow:
                    self._group.backend.listener(notice)
                future.error = future.error or self._group.backend.listener.settings.error
            case NeedsEventLoop():
                self.needs_loop = True
            case SharingProblem():
                self.note_sharing_problem(event)

    def note_sharing_problem(self, problem: SharingProblem) -> None:
        """Ask for a worker for each environment, or note that one has found another way."""
        if problem.separated is None:
            self.problem = problem
        else:
            self._group.note_separated(problem)
