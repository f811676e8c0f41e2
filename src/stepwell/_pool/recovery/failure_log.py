"""Counts, logs and files a pool's failures, and words the errors that reach the user."""

import traceback
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from stepwell._backends.losses import was_in_policy
from stepwell._errors import EnvTimeoutError, WorkerDiedError, log, name_environments
from stepwell._pool.statistics import EnvStatus
from stepwell._protocol.config import WorkerConfig
from stepwell._protocol.deadlines import Stage
from stepwell._protocol.failures import FailureAction
from stepwell._protocol.replies import Failure, Replayed
from stepwell._worker.envs.exits import ended_its_process


class FailureLog:
    """Is told of every failure, with the decision about it.

    Attributes:
        blocks: The environments of each worker.
        config: The workers' present configuration.
        never_reset: The environments that have yet to finish their first reset.
        given_up: By environment, the latest error that was not survived.
        write_failure: Writes a failure file, and returns the command that runs it.
    """

    def __init__(self, blocks: list[range], config: WorkerConfig) -> None:
        num_envs = blocks[-1].stop
        self.blocks = blocks
        self.never_reset = set(range(num_envs))
        self.write_failure: Callable[[Failure], str] | None = None
        self.config = config
        self._first_errors: dict[int | None, BaseException] = {}
        self._counts: Counter[type] = Counter()
        self._restarts = [0] * num_envs
        self._causes = [""] * num_envs
        self._last_errors: dict[int, BaseException] = {}
        self._caused = [0] * num_envs
        self._interruptions = [0] * num_envs
        self._unexplained = [0] * num_envs
        self.given_up: dict[int, BaseException] = {}
        self._replays = [0] * num_envs
        self._has_said_what_is_carried = False

    def counts(self) -> dict[str, Any]:
        """Return the fields of `Statistics` that are about failures."""
        deaths, timeouts = self._counts[WorkerDiedError], self._counts[EnvTimeoutError]
        return {
            "exceptions": self._counts.total() - deaths - timeouts,
            "worker_deaths": deaths,
            "timeouts": timeouts,
            "restarts": tuple(self._restarts),
            "replays": tuple(self._replays),
        }

    def record(
        self, failure: Failure, lost: Sequence[int], restarted: Sequence[int]
    ) -> BaseException | None:
        """Count and log a failure. Return the error to raise, or `None` if it was survived."""
        error, env_id = failure.error, failure.env_id
        if env_id is not None and not ended_its_process(error):
            _attribute(error, failure)
        if hint := _debugger_hint(error) or self._sharing_hint(failure):
            _add_note(error, hint)
        if not failure.streak:
            return error
        self._counts[type(error)] += 1
        if env_id is not None:
            self._caused[env_id] += 1
        for each in lost:
            self._causes[each], self._last_errors[each] = failure.cause, error
            self._interruptions[each] += 1
            self._unexplained[each] += env_id is None
        if failure.streak == 1 or env_id not in self._first_errors:
            self._first_errors[env_id] = error
        remark = " ".join(filter(None, [hint, self._write_file(failure)]))
        max_restarts = self.config.failure_policy.max_restarts
        if failure.action is not FailureAction.RAISE:
            replaying = failure.action is FailureAction.REPLAY
            allowed = "" if max_restarts is None else f" of {max_restarts} allowed"
            log.warning(
                "%s %s (failure %d%s in a row): %s%s",
                "Replaying" if replaying else "Restarting",
                name_environments(restarted if restarted and not replaying else lost),
                *(failure.streak, allowed, failure.cause, remark and f". {remark}"),
            )
            if restarted:
                self.say_what_is_carried()
            for each in restarted:
                self._restarts[each] += 1
            return None
        original = self._first_errors.pop(env_id)
        self.given_up.update(dict.fromkeys(lost, original))
        if failure.streak > 1:
            _add_note(
                original,
                f"Gave up after {failure.streak} failures in a row "
                f"(max_restarts={max_restarts}). The last was {failure.cause}",
            )
        return original

    def say_what_is_carried(self) -> None:
        """Log what new instances get, when the first is needed or the pool is first saved."""
        if not self._has_said_what_is_carried:
            self._has_said_what_is_carried = True
            log.info(
                "New instances get the settings, the state of the libraries' wrappers, and the "
                "attributes in carry=%r. All else starts anew.",
                self.config.carry,
            )

    def status(self, env_id: int, episodes: int, against_spares: list[str]) -> EnvStatus:
        error = self._last_errors.get(env_id)
        counts = self._interruptions[env_id], self._caused[env_id], self._unexplained[env_id]
        last = self._causes[env_id], error, bool(error and was_in_policy(error))
        rest = self.given_up.get(env_id), episodes, tuple(against_spares)
        return EnvStatus(self._restarts[env_id], *counts, *last, *rest)

    def record_replay(self, replay: Replayed) -> None:
        """Count a replay after a failure, which is a restart if it met an obstacle."""
        if replay.obstacle is None:
            self._replays[replay.env_id] += 1
        else:
            self._restarts[replay.env_id] += 1
            self._causes[replay.env_id] += f"; it could not be replayed, because {replay.obstacle}"
            message = "Restarting environment %d, which can't be replayed: %s."
            log.warning(message, replay.env_id, replay.obstacle)

    def _sharing_hint(self, failure: Failure) -> str:
        """Point to sharing a process, for a failure at the start of an environment that does."""
        env_id, stage = failure.env_id, failure.stage
        if env_id not in self.never_reset or stage not in (Stage.CONSTRUCTION, Stage.RESET):
            return ""
        assert env_id is not None
        block = self.blocks[bisect(self.blocks, env_id, key=lambda block: block.stop)]
        # During a construction, the rest of the block are yet to be built.
        count = env_id - block.start if stage is Stage.CONSTRUCTION else len(block) - 1
        if not count or self.config.isolates(block):
            return ""
        first = block.start + (block.start == env_id)
        more = f" and {count - 1} more" * (count > 1)
        return (
            f"It shares its process with environment {first}{more}. If its simulator needs a "
            "process to itself, pass workers=len(env_fns)."
        )

    def _write_file(self, failure: Failure) -> str:
        """Write the failing episode, and note on the error where it is or why it is nowhere."""
        if self.write_failure is None or failure.reproducer is None:
            return ""
        remark = f"No failure file was written: {failure.reproducer}"
        if not isinstance(failure.reproducer, str):
            try:
                remark = f"To run the episode again: {self.write_failure(failure)}"
            except (OSError, TypeError, ValueError) as obstacle:
                remark = f"No failure file was written: {obstacle}"
        _add_note(failure.error, remark)
        return remark


def _add_note(error: BaseException, note: str) -> None:
    with suppress(AttributeError):  # A frozen exception.
        error.add_note(note)


def _debugger_hint(error: BaseException) -> str:
    """Say why `breakpoint()` failed. The debugger quits, in a way that differs between versions."""
    frames = traceback.walk_tb((error.__cause__ or error).__traceback__)
    # Frames that came from another process are rebuilt, with no local variables.
    if any(
        frame.f_globals.get("__name__") == "bdb" and "self" not in frame.f_locals
        for frame, _ in frames
    ):
        return "A debugger has no terminal in a worker. To use breakpoint(), pass workers=0."
    return ""


def _attribute(error: BaseException, failure: Failure) -> None:
    during = "" if failure.stage is None else f" during {failure.stage}"
    with suppress(AttributeError):  # A frozen exception.
        error.env_id = failure.env_id  # type: ignore[attr-defined]
        error.add_note(f"Raised by environment {failure.env_id}{during}.")
