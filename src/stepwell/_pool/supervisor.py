"""Notices workers that have died or hung, and replaces them as the failure policy says."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from stepwell._backends import losses
from stepwell._backends.handle import Future
from stepwell._errors import EnvTimeoutError
from stepwell._pool.rollouts.future import RolloutFuture
from stepwell._protocol.commands import Attach, Reset, Restore, Wait
from stepwell._protocol.deadlines import Stage
from stepwell._protocol.failures import FailureAction, FailureState
from stepwell._protocol.replies import Failure
from stepwell._protocol.status import BACKED_UP
from stepwell._worker.recovery.failure_states import FailureStates
from stepwell._worker.recovery.handler import was_killed

if TYPE_CHECKING:
    from stepwell._pool.worker_group import WorkerGroup


class _Ended(NamedTuple):
    """What is left of a lost worker."""

    unanswered: list[Future]
    answered_late: bool
    """Whether it answered the caller's awaited command while it was being ended."""
    had_worked: bool
    """Whether it had got any of the caller's work done."""


class Supervisor:
    """Does for a lost process what `FailureHandler` does, in the worker, for an exception."""

    def __init__(self, group: "WorkerGroup") -> None:
        self.next_inspection = 0.0
        self._group = group
        self._blameless: dict[int, FailureState] = {}
        """By worker, the losses during start-up or while no environment was running."""
        self._set_up_commands: dict[int, int] = {}
        """By worker that is a replacement, how many commands it got before any of the caller's."""

    def forget_start_up_failures(self) -> None:
        self._blameless.clear()

    def inspect(self, now: float) -> None:
        """Look at every busy worker, and deal with those that are lost."""
        group = self._group
        self.next_inspection = now + group.config.deadlines.inspection_interval
        if not group.may_replace():
            return
        for indices, failure in (group.subworkers.losses if group.subworkers else self._losses)(
            now
        ):
            self._on_loss(indices, failure)

    def replace_ended(self, index: int) -> None:
        """Replace a worker whose loss has been raised, now that it is needed again."""
        self._replace(index, "", [], restarted=self._group.partition.blocks[index])

    def _losses(self, now: float) -> Iterator[tuple[list[int], Failure]]:
        group = self._group
        for index, handle in enumerate(group.handles):
            if handle.busy:
                block, deadlines = group.partition.blocks[index], group.config.deadlines
                if group.config.isolates(block):
                    deadlines = deadlines.backstop()
                handle.worker.pass_notices(group.backend.listener)
                if failure := losses.inspect(handle.worker, handle.answered, block, deadlines, now):
                    yield [index], failure

    def _on_loss(self, indices: list[int], failure: Failure) -> None:
        """Deal with one failure. It costs several workers if they are subworkers of one process."""
        group = self._group
        lost = [env_id for index in indices for env_id in group.partition.blocks[index]]
        ended = {index: self._end(index) for index in indices}
        blamed = indices[0] if failure.env_id is None else group.partition.worker_of[failure.env_id]
        unanswered, answered_late, _ = ended.get(blamed, _Ended([], False, False))
        # One that has work and never finishes any may be the cause, however the others get on.
        had_worked = all(it.had_worked for it in ended.values() if it.unanswered or len(ended) == 1)

        is_replaying = bool(unanswered) and _is_set_up(unanswered[0])
        failure = self._decide(indices[0], failure, had_worked, is_replaying)
        if answered_late:
            self._note_late_answer(failure)
        restarted: Sequence[int] = lost
        if group.attachment:
            failure = self._with_reproducer(failure, unanswered)
            self._skip_failed_seed(failure, unanswered)
            if group.config.failure_policy.on_failure == "replay":
                failed_again = failure.action is FailureAction.RESTART
                restarted = [it for it in lost if failed_again and failure.env_id in (it, None)]

        error = group.failures.record(failure, lost, restarted)
        delay = group.config.failure_policy.delay(failure.streak)
        for index in indices:
            handle = group.handles[index]
            if error is None:
                try:
                    self._replace(index, failure.cause, ended[index].unanswered, restarted, delay)
                    continue
                except (OSError, RuntimeError, MemoryError) as obstacle:
                    error = obstacle
                    error.__context__ = failure.error
            group.states.require_reset(group.partition.blocks[index], error)
            handle.fail(error)

    def _end(self, index: int) -> _Ended:
        """End a lost worker, take what it has left, and return its rows to a whole state."""
        group = self._group
        handle = group.handles[index]
        handle.worker.pass_notices(group.backend.listener)
        handle.worker.kill()
        awaited = handle.unanswered[0] if handle.unanswered else None
        handle.collect()
        unanswered = list(handle.unanswered)
        if unanswered and handle.worker.status.words[BACKED_UP] == handle.answered:
            group.states.table.roll_back(unanswered[0].part.env_ids)
        # The first two commands of any worker build and attach, or attach and restore.
        set_up_commands = self._set_up_commands.get(index, 2)
        had_worked = bool(group.attachment) and handle.answered > set_up_commands
        if unanswered and type(rollout := unanswered[0]) is RolloutFuture:
            group.replies.read_partial_replies(rollout, handle.answered)
            if group.config.keeps_state:
                had_worked |= rollout.resume(group.states)
        handle.worker.terminate(0)
        answered_late = awaited is not None and awaited.done and not _is_set_up(awaited)
        return _Ended(unanswered, answered_late, had_worked)

    def _decide(
        self, index: int, failure: Failure, had_worked: bool, is_replaying: bool
    ) -> Failure:
        """Ask the policy, about the environment to blame or else about the worker."""
        group = self._group
        policy = group.config.failure_policy
        if group.attachment and failure.env_id is not None:
            states = FailureStates(group.states.table)
            state = states[failure.env_id]
            is_cut_short = is_replaying and was_killed(failure.error)
            if is_cut_short and state.streak < policy.replays_in_a_row:
                state = policy.after_failed_replay(state)
            action, streak, states[failure.env_id] = policy.after_failure(state)
        else:
            streak = 0 if had_worked else self._blameless.get(index, FailureState()).streak
            can_replay = bool(group.attachment) and streak < policy.replays_in_a_row
            decision = policy.after_failure(FailureState(streak), can_replay)
            action, streak, self._blameless[index] = decision
        return replace(failure, streak=streak, action=action)

    def _note_late_answer(self, failure: Failure) -> None:
        """Count a hang as got past, if its call returned while the worker was being ended.

        The environment's next failure would otherwise be taken for the same one, and not replayed.
        """
        group, env_id = self._group, failure.env_id
        is_hang = isinstance(failure.error, EnvTimeoutError)
        if is_hang and env_id is not None and failure.action is FailureAction.REPLAY:
            states = FailureStates(group.states.table)
            states[env_id] = group.config.failure_policy.after_recovery(states[env_id])

    def _with_reproducer(self, failure: Failure, unanswered: list[Future]) -> Failure:
        group = self._group
        if not (unanswered and group.config.writes_failure_files and group.states.journals):
            return failure
        journals, table, future = group.states.journals, group.states.table, unanswered[0]
        if type(future) is RolloutFuture:
            future = Future(future.part, future.next_step, None)
        return replace(
            failure, reproducer=journals.reproducer(failure, future, table, group.config)
        )

    def _skip_failed_seed(self, failure: Failure, unanswered: list[Future]) -> None:
        """Keep a reset that has ended its process from being tried with the same seed for ever."""
        if failure.stage is not Stage.RESET or failure.action is FailureAction.REPLAY:
            return
        self._group.states.table.episodes[failure.env_id] += 1
        for future in unanswered[:1] if failure.streak > 1 else ():  # The caller's is tried twice.
            if isinstance(future.command, Reset) and failure.env_id in future.part.env_ids:
                future.command.seeds[future.part.env_ids.index(failure.env_id)] = None
                future.message = self._group.backend.encode(future.command)

    def _replace(
        self,
        index: int,
        cause: str,
        unanswered: list[Future],
        restarted: Sequence[int],
        delay: float = 0.0,
    ) -> None:
        """Start a new worker, and give it the old one's environments and unanswered commands.

        The environments that are in use, and are not `restarted`, are replayed.
        """
        group, states, restarts = self._group, self._group.states, set(restarted)
        set_up = [group.future(index, Wait(delay))] if delay else []
        if group.attachment:
            resets = [it for it in unanswered if isinstance(it.command, Reset)]
            resetting = {env_id for future in resets for env_id in future.part.env_ids}
            each = [
                states.state_of(
                    env_id,
                    steppable=env_id not in states.need_reset
                    or (env_id in restarts and env_id in resetting),
                    replays=env_id not in restarts,
                )
                for env_id in group.partition.blocks[index]
            ]
            set_up += [group.future(index, it) for it in (group.attachment, Restore(each, cause))]
            unanswered = [future for future in unanswered if not _is_set_up(future)]
            self._set_up_commands[index] = len(set_up)
        unanswered = [future for future in unanswered if not isinstance(future.command, Wait)]
        handle = group.start_worker(index)
        group.handles[index] = handle
        for future in set_up + unanswered:
            handle.submit(future)


def _is_set_up(future: Future) -> bool:
    command = future.command
    return isinstance(command, Attach) or (isinstance(command, Restore) and not command.is_saved)
