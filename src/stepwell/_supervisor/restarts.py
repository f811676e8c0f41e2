"""Decides whether a failure is survived."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

OnFailure: TypeAlias = Literal["raise", "restart"]


@dataclass(frozen=True)
class RestartPolicy:
    on_failure: OnFailure = "raise"
    max_restarts: int = 3

    @property
    def restarts(self) -> bool:
        return self.on_failure != "raise"

    def survives(self, streak: int) -> bool:
        """`streak` counts the culprit's failures since it last made progress, this one included."""
        return self.restarts and streak <= self.max_restarts
