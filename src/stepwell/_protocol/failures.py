"""Decides what follows a failure. Exceptions, deaths and hangs all go through this one machine.

failure            -> one more in a row, then REPLAY, RESTART or RAISE
past the failure   -> one fewer, since a replay that worked has hidden it
end of an episode  -> none
100 good steps     -> none, since the episodes of a continuing task never end
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal, NamedTuple, TypeAlias

OnFailure: TypeAlias = Literal["raise", "restart", "replay"]

STEPS_THAT_END_A_STREAK = 100
LONGEST_DELAY = 60.0
_MOST_REPLAYS = 10


class FailureAction(Enum):
    RAISE = auto()
    RESTART = auto()
    REPLAY = auto()


class FailureState(NamedTuple):
    """What is remembered of one environment's failures."""

    streak: int = 0
    """Its failures in a row."""
    replayed: bool = False
    """Whether it has been replayed since the last of them, and has yet to get past that."""

    def after_failed_replay(self) -> "FailureState":
        """Return the state of an environment that is restarted, as its replay went wrong."""
        return FailureState(self.streak)

    def after_recovery(self) -> "FailureState":
        """Return the state of a replayed environment that has got past its failure."""
        return FailureState(max(self.streak - 1, 0))


class FailureStates:
    """Keeps each environment's `FailureState` in a table's columns, where it outlives a worker."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self._streaks, self._replayed = columns["failure_streak"], columns["replayed"]

    def __getitem__(self, row: int) -> FailureState:
        return FailureState(int(self._streaks[row]), bool(self._replayed[row]))

    def __setitem__(self, row: int, state: FailureState) -> None:
        self._streaks[row], self._replayed[row] = state

    def end_streak(self, row: int) -> None:
        self._streaks[row] = 0

    def rows_with_streaks(self) -> list[int]:
        rows: list[int] = self._streaks.nonzero()[0].tolist()
        return rows

    def replayed_rows(self) -> set[int]:
        return set(self._replayed.nonzero()[0].tolist())


class Decision(NamedTuple):
    action: FailureAction
    streak: int
    """The failures in a row, with this one."""
    next_state: FailureState


@dataclass(frozen=True)
class FailurePolicy:
    on_failure: OnFailure = "raise"
    max_restarts: int | None = 3
    restart_delay: float = 1.0

    @property
    def restarts(self) -> bool:
        """Whether any failure is survived."""
        return self.on_failure != "raise"

    def may_replay_again(self, times: int) -> bool:
        """Return whether to begin a replay that was cut short so often through no fault of its own.

        The last failure that is allowed is kept for a restart.
        """
        most = _MOST_REPLAYS if self.max_restarts is None else max(self.max_restarts - 1, 2)
        return self.restarts and times < most

    def after_failure(self, state: FailureState, can_replay: bool = True) -> Decision:
        """Decide what to do about one more failure. A replay is tried once for each."""
        streak = state.streak + 1
        if not self.restarts or (self.max_restarts is not None and streak > self.max_restarts):
            return Decision(FailureAction.RAISE, streak, FailureState())
        replays = self.on_failure == "replay" and can_replay and not state.replayed
        action = FailureAction.REPLAY if replays else FailureAction.RESTART
        return Decision(action, streak, FailureState(streak, replays))

    def delay(self, streak: int) -> float:
        """Return the seconds to wait before going on, after this many failures in a row."""
        if streak < 2:
            return 0.0
        doubled = self.restart_delay * 2.0 ** min(streak - 2, 64)
        return min(doubled, max(LONGEST_DELAY, self.restart_delay))
