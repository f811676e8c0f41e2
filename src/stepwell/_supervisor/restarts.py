"""Decides what follows a failure."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, TypeAlias

OnFailure: TypeAlias = Literal["raise", "restart", "replay"]


class Verdict(Enum):
    RAISE = auto()
    RESTART = auto()
    REPLAY = auto()


@dataclass(frozen=True)
class RestartPolicy:
    on_failure: OnFailure = "raise"
    max_restarts: int = 3

    @property
    def restarts(self) -> bool:
        return self.on_failure != "raise"

    def decide(self, streak: int, retried: bool = False) -> Verdict:
        """`streak` counts the culprit's failures since it last made progress, this one included.
        `retried` says that it has been replayed since the last one, and has not got past it."""
        if not self.restarts or streak > self.max_restarts:
            return Verdict.RAISE
        return Verdict.REPLAY if self.on_failure == "replay" and not retried else Verdict.RESTART
