"""Passes the results and events in workers' replies to the parts of a pool that they concern."""

from typing import TYPE_CHECKING, Any

from stepwell._backends.base import CUT_SHORT
from stepwell._backends.handle import Future
from stepwell._errors import log
from stepwell._pool.rollouts.future import RolloutFuture
from stepwell._protocol.commands import Abandon, Close, Reset, Restore, Step
from stepwell._protocol.replies import (
    CarriedState,
    Event,
    Failure,
    GaveUp,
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
    StepTaken,
    Stopped,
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

    def read(self, future: Future, message: Any) -> list[Future] | None:
        """Take in the reply to a command. If that is unfinished, return what is to run next."""
        if message is CUT_SHORT:
            return None
        group, command = self._group, future.command
        if type(future) is RolloutFuture:
            self.read_partial_replies(future, group.handles[future.part.worker].answered - 1)
        reply = self._decode(message) if message else None
        if reply and reply.is_paused:
            return self._on_pause(future, reply)
        if group.states.journal and type(command) is Step:
            group.states.journal.note_step(future.part.worker, command.rows, command.actions)
        if not reply:
            return None
        self._take(future, reply)
        group.states.update(future)
        if type(future) is RolloutFuture:
            future.update(group.states)
            if future.goes_on and not future.error:
                future.go_on()
                return [future]
        elif type(command) is Reset and not future.error:
            group.failures.never_reset.difference_update(future.part.env_ids)
        return None

    def read_partial_replies(self, future: RolloutFuture, number: int) -> None:
        """Read the segments that a worker has left for its command `number`."""
        for message in self._group.handles[future.part.worker].worker.partial_replies(number):
            self._take(future, self._decode(message))

    def _decode(self, message: Any) -> Reply:
        try:
            return self._group.backend.decode(message)
        except Exception as error:
            error.add_note("The caller could not unpickle a worker's result.")
            return Reply(None, [Failure(None, None, error)])

    def _take(self, future: Future, reply: Reply) -> None:
        future.take(reply.result)
        for event in reply.events:
            self._on_event(future, event)

    def _on_pause(self, future: Future, reply: Reply) -> list[Future] | None:
        """Bring the pool up to a paused command, and return its decision and that command."""
        group, index = self._group, future.part.worker
        stopped: Stopped | None = reply.result
        if stopped:
            block = group.partition.blocks[index]
            for name, values in stopped.columns.items():
                group.states.table.columns[name][block.start : block.stop] = values
            if type(future) is RolloutFuture:
                future.update_journal(group.states)
        for event in reply.events:
            self._on_event(future, event)
        try:
            command = group.supervisor.on_exception(stopped) if stopped else Abandon()
        except Exception as error:  # A logging filter's, for example. The rows are half written.
            future.error = error
            group.states.update(future)
            raise
        # A refused command is in the queue again already, and `Close` ends a pause by itself.
        later = group.handles[index].unanswered
        if future.command is None or (later and type(later[0].command) is Close):
            return None
        return [group.future(index, command), future]

    def _on_event(self, future: Future, event: Event) -> None:
        match event:
            case InfoLayout(fields):
                self._group.states.records.learn(fields)
            case CarriedState(env_id, update):
                self._group.states.histories[env_id].update_carried(update)
            case InitialState(env_id, initial, missing):
                self._group.states.histories[env_id].carried = initial
                self._group.carry_log.note_built(env_id, initial, missing)
            case NotCarried(env_id, label, reason) if self._group.carry_log.is_new(label):
                log.warning("In environment %d, %s is not carried: it %s.", env_id, label, reason)
            case Failure():
                lost = future.part.env_ids if event.env_id is None else [event.env_id]
                error = self._group.failures.record(event, lost, [])
                future.error = future.error or error
                if event.streak:
                    self._group.states.require_reset(lost, error)
            case GaveUp(env_id):
                error = self._group.failures.given_up[env_id]
                future.error = future.error or error
                self._group.states.require_reset([env_id], error)
            case StepTaken(rows, actions) if self._group.states.journal:
                self._group.states.journal.note_step(future.part.worker, rows, actions)
            case Replayed(env_id, obstacle):
                if isinstance(future.command, Restore) and future.command.is_saved and obstacle:
                    self._group.states.unrestored[env_id] = obstacle
                else:
                    self._group.failures.record_replay(event)
            case RunStopped() | NextActions() if type(future) is RolloutFuture:
                future.note(event)
            case RunStopped(cause):
                self._on_event(future, Failure(None, None, cause))
            case Notices():
                listener = self._group.backend.listener
                self._group.handles[future.part.worker].pass_notices(event, listener)
                future.error = future.error or listener.settings.error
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
