"""What the caller knows of each environment, kept up to date from the workers' replies."""

import os
import shlex
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gymnasium.error import ResetNeeded

from stepwell._errors import (
    EnvTimeoutError,
    PackingWarning,
    WorkerDiedError,
    log,
    name_environments,
)
from stepwell._pool.journals import Journals
from stepwell._pool.line import Ticket
from stepwell._schema.info_records import RecordReader
from stepwell._schema.table import Table
from stepwell._shard.journal import Episode
from stepwell._shard.messages import Event, Failure, InfoLayout, Replay, Reply, Rules
from stepwell._shard.settings import MAX_CALLS_PER_NAME
from stepwell._shard.slot import History, SavedEnv
from stepwell._supervisor.restarts import Verdict

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Ledger:
    table: Table
    journals: Journals

    def __init__(self, num_envs: int, decode: Callable[[Any], Reply], rules: Rules) -> None:
        self.histories = [History() for _ in range(num_envs)]
        self.need_reset: dict[int, str] = dict.fromkeys(range(num_envs), "")
        """The environments that can't be stepped, with the cause if it is a failure."""
        self._decode = decode
        self.write_failure: Callable[[Failure], Path] | None = None
        self.records = RecordReader()
        self.unrestored: dict[int, str] = {}
        self._journals = rules.journal
        self._max_restarts = rules.restart_policy.max_restarts
        self._first_errors: dict[int | None, BaseException] = {}
        self._counts: Counter[type] = Counter()
        self._restarts = [0] * num_envs
        self._replays = [0] * num_envs
        self._warned = False
        self._overflowed: set[str] = set()

    def counts(self) -> dict[str, Any]:
        """The fields of `Statistics` that are about failures."""
        deaths, timeouts = self._counts[WorkerDiedError], self._counts[EnvTimeoutError]
        return {
            "exceptions": self._counts.total() - deaths - timeouts,
            "worker_deaths": deaths,
            "timeouts": timeouts,
            "restarts": tuple(self._restarts),
            "replays": tuple(self._replays),
        }

    def check_steppable(self, env_ids: list[int]) -> None:
        if blocked := [env_id for env_id in env_ids if env_id in self.need_reset]:
            cause = self.need_reset[blocked[0]]
            reason = f", after a failure ({cause})" if cause else ""
            raise ResetNeeded(f"{name_environments(blocked)} must be reset before a step{reason}")

    def spoil(self, env_ids: Iterable[int], error: BaseException) -> None:
        """Their results are lost, so their episodes can't go on."""
        self.need_reset.update(dict.fromkeys(env_ids, Failure(None, None, error).cause))

    def digest(self, ticket: Ticket, reply: Any) -> None:
        try:
            result, events = self._decode(reply)  # type: ignore[misc]
        except Exception as error:
            error.add_note("The caller could not unpickle a worker's result.")
            result, events = None, [Failure(None, None, error)]
        ticket.result = result
        if events:
            self._react(ticket, events)
        method, env_ids = ticket.request[0], ticket.share.env_ids
        if method == "step" or method == "reset" or method == "restore":
            if result and result[1]:
                self.table.observations.write_variable(env_ids, result[1])
            if ticket.error:
                self.spoil(env_ids, ticket.error)
            elif method == "reset" and result:
                for env_id in env_ids:
                    self.need_reset.pop(env_id, None)
            elif method == "restore" and result:
                self._resume(env_ids, ticket.request[2])
        elif method == "apply":
            failures = [event for event in events if isinstance(event, Failure)]
            refused = {each.env_id for each in failures if each.verdict is Verdict.RAISE}
            for env_id, setting in zip(env_ids, ticket.request[2], strict=True):
                if env_id not in refused:
                    if self._journals:
                        self.journals.note_setting(env_id, setting)
                    if self.histories[env_id].settings.add(setting):
                        self._warn_of_eviction(setting.name)

    def record(
        self, failure: Failure, lost: Sequence[int], restarted: Sequence[int]
    ) -> BaseException | None:
        """Counts and logs a failure. Returns the error to raise, unless it was survived."""
        error, env_id = failure.error, failure.env_id
        if env_id is not None and not isinstance(error, WorkerDiedError | EnvTimeoutError):
            _attribute(error, failure)
        if not failure.streak:
            return error
        self._counts[type(error)] += 1
        if failure.streak == 1 or env_id not in self._first_errors:
            self._first_errors[env_id] = error
        remark = self._file_away(failure)
        if failure.verdict is not Verdict.RAISE:
            replaying = failure.verdict is Verdict.REPLAY
            log.warning(
                "%s %s (failure %d of %d allowed in a row): %s%s",
                "Replaying" if replaying else "Restarting",
                *(
                    name_environments(restarted if restarted and not replaying else lost),
                    failure.streak,
                ),
                *(self._max_restarts, failure.cause, remark and f" ({remark})"),
            )
            for each in restarted:
                self._restarts[each] += 1
            return None
        original = self._first_errors.pop(env_id)
        if failure.streak > 1:
            original.add_note(
                f"Gave up after {failure.streak} failures in a row "
                f"(max_restarts={self._max_restarts}). The last was {failure.cause}"
            )
        return original

    def _warn_of_eviction(self, name: str) -> None:
        if name not in self._overflowed:
            self._overflowed.add(name)
            message = "New instances will get only the last %d different broadcasts of %r."
            log.warning(message, MAX_CALLS_PER_NAME, name)

    def _file_away(self, failure: Failure) -> str:
        """Writes the failing episode, and notes on the error where it is or why it is nowhere."""
        if self.write_failure is None or failure.incident is None:
            return ""
        remark = f"No failure file was written: {failure.incident}"
        if not isinstance(failure.incident, str):
            try:
                path = self.write_failure(failure)
            except (OSError, TypeError, ValueError) as obstacle:
                remark = f"No failure file was written: {obstacle}"
            else:
                remark = f"To run the episode again: stepwell replay {shlex.quote(str(path))}"
        with suppress(AttributeError):  # A frozen exception.
            failure.error.add_note(remark)
        return remark

    def _resume(self, env_ids: list[int], saved: list[SavedEnv]) -> None:
        for env_id, own in zip(env_ids, saved, strict=True):
            if isinstance(own.episode, Episode) and env_id not in self.unrestored:
                self.journals.adopt(env_id, own.episode)
                self.need_reset.pop(env_id, None)
            elif own.last_observation:
                self.need_reset.pop(env_id, None)

    def _react(self, ticket: Ticket, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, InfoLayout):
                self.records.learn(event.fields)
            elif isinstance(event, Failure):
                lost = ticket.share.env_ids if event.env_id is None else [event.env_id]
                error = self.record(event, lost, lost if event.verdict is Verdict.RESTART else [])
                ticket.error = ticket.error or error
                if error and event.streak:
                    self.spoil(lost, error)
            elif isinstance(event, Replay):
                self._count_replay(event, restoring=ticket.request[0] == "restore")
            elif not self._warned:
                self._warned = True
                message = f"Environments {event.reason}. To give each a process, pass "
                warn_user(PackingWarning(f"{message}workers=len(env_fns)."))

    def _count_replay(self, replay: Replay, restoring: bool) -> None:
        if replay.obstacle is None:
            self._replays[replay.env_id] += 1
        elif restoring:
            self.unrestored[replay.env_id] = replay.obstacle
        else:
            self._restarts[replay.env_id] += 1
            message = "Restarting environment %d, which can't be replayed: %s."
            log.warning(message, replay.env_id, replay.obstacle)


def warn_user(warning: Warning) -> None:
    """Warns at the nearest line outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)


def _attribute(error: BaseException, failure: Failure) -> None:
    during = "" if failure.stage is None else f" during {failure.stage}"
    with suppress(AttributeError):  # A frozen exception.
        error.env_id = failure.env_id  # type: ignore[attr-defined]
        error.add_note(f"Raised by environment {failure.env_id}{during}.")
