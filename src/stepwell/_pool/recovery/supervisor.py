"""Decides what follows each exception, death and hang, and replaces the workers that are lost."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from stepwell._backends import losses
from stepwell._backends.handle import Future
from stepwell._errors import EnvTimeoutError, was_killed
from stepwell._pool.recovery.reproducers import call_during, reproducer_of
from stepwell._pool.rollouts.future import RolloutFuture
from stepwell._protocol.commands import Abandon, Attach, Recover, Reset, Restore, Wait
from stepwell._protocol.deadlines import Stage
from stepwell._protocol.failures import Decision, FailureAction, FailureState, FailureStates
from stepwell._protocol.replies import Failure, Stopped
from stepwell._protocol.state import FailedCall
from stepwell._protocol.status import BACKED_UP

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
    """Is the one part of the engine that asks the failure policy. Workers do as it decides."""

    def __init__(self, group: "WorkerGroup") -> None:
        self.next_inspection = 0.0
        self._group = group
        self._blameless: dict[int, FailureState] = {}
        """By worker, the losses during start-up or while no environment was running."""
        self._unbuilt: dict[int, FailureState] = {}
        """By environment, the exceptions of its first construction."""
        self._set_up_commands: dict[int, int] = {}
        """By worker that is a replacement, how many commands it got before any of the caller's."""

    def forget_start_up_failures(self) -> None:
        self._blameless.clear()
        self._unbuilt.clear()

    def on_exception(self, stopped: Stopped) -> Recover:
        """Decide about an environment that has raised in a worker that lives on."""
        group, (failure, call, _) = self._group, stopped
        policy, env_id = group.config.failure_policy, failure.env_id
        assert env_id is not None
        if not group.attachment:
            decision = policy.after_failure(self._unbuilt.get(env_id, FailureState()), False)
            self._unbuilt[env_id] = decision.next_state
        elif call:
            decision = self._decide_about(env_id, is_cut_short=False)
        elif policy.may_replay_again(failure.streak - 1):
            # A kill from outside is not the environment's failure, so its state stays as it is.
            decision = Decision(FailureAction.REPLAY, failure.streak, self._states[env_id])
        else:
            return Recover(FailureAction.RAISE, self._states[env_id])
        action, streak, state = decision
        failure = self._with_reproducer(replace(failure, streak=streak, action=action), call)
        group.failures.record(failure, [env_id], [env_id] * (action is FailureAction.RESTART))
        episode = group.states.episode(env_id) if call and action is FailureAction.REPLAY else None
        return Recover(action, state, policy.delay(streak), episode)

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

    @property
    def _states(self) -> FailureStates:
        return FailureStates(self._group.states.table.columns)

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
            if unanswered and group.config.writes_failure_files:
                call = call_during(failure, unanswered[0], group.states, group.config)
                failure = self._with_reproducer(failure, call)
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
        unanswered = [it for it in handle.unanswered if not _is_about_a_pause(it)]
        if unanswered and handle.worker.status.words[BACKED_UP] >= handle.answered:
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
            is_cut_short = is_replaying and was_killed(failure.error)
            action, streak, _ = self._decide_about(failure.env_id, is_cut_short)
        else:
            streak = 0 if had_worked else self._blameless.get(index, FailureState()).streak
            can_replay = bool(group.attachment) and policy.may_replay_again(streak)
            decision = policy.after_failure(FailureState(streak), can_replay)
            action, streak, self._blameless[index] = decision
        return replace(failure, streak=streak, action=action)

    def _decide_about(self, env_id: int, is_cut_short: bool) -> Decision:
        """Ask the policy about an environment. A replay `is_cut_short` by a kill from outside."""
        state, policy = self._states[env_id], self._group.config.failure_policy
        if is_cut_short and policy.may_replay_again(state.streak):
            state = state.after_failed_replay()
        decision = policy.after_failure(state)
        self._states[env_id] = decision.next_state
        return decision

    def _note_late_answer(self, failure: Failure) -> None:
        """Count a hang as got past, if its call returned while the worker was being ended.

        The environment's next failure would otherwise be taken for the same one, and not replayed.
        """
        env_id, is_hang = failure.env_id, isinstance(failure.error, EnvTimeoutError)
        if is_hang and env_id is not None and failure.action is FailureAction.REPLAY:
            self._states[env_id] = self._states[env_id].after_recovery()

    def _with_reproducer(self, failure: Failure, call: FailedCall | None) -> Failure:
        states, env_id = self._group.states, failure.env_id
        if not (call and self._group.config.writes_failure_files) or env_id is None:
            return failure
        reproducer = reproducer_of(call, states.episode(env_id), states.histories[env_id])
        return replace(failure, reproducer=reproducer)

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


def _is_about_a_pause(future: Future) -> bool:
    return future.command is None or isinstance(future.command, Recover | Abandon)


def _is_set_up(future: Future) -> bool:
    command = future.command
    return isinstance(command, Attach) or (isinstance(command, Restore) and not command.is_saved)
