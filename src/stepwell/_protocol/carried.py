"""The state that outlives an environment's episodes, in the form in which it travels.

Its parts are keyed by labels such as `NormalizeReward.return_rms`: a layer, and its attribute.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

Values: TypeAlias = dict[str, Any]
"""Attributes by label, each as `envs.carry.values.flatten` returns it. Never changed in place."""


class Log(NamedTuple):
    """Part of a sequence that only grows, so that an episode need send only what it has added."""

    first: int
    stop: int
    shared: Any
    """A list or bytearray that begins with entry `first`. Later logs may have appended to it."""
    limit: int | None = None
    """How many of the last entries are needed."""

    @property
    def entries(self) -> Any:
        return self.shared[: self.stop - self.first]

    def since(self, count: int) -> "Log":
        """Return the part that follows the first `count` entries."""
        first = max(count, self.first)
        return Log(first, self.stop, self.shared[first - self.first : self.stop - self.first])

    def followed_by(self, later: "Log") -> "Log":
        if not (later.first and self.first <= later.first <= self.stop):
            return later
        shared, first = self.shared, self.first
        if len(shared) != later.first - first:
            shared = shared[: later.first - first]
        shared += later.entries
        if later.limit and len(shared) > 2 * later.limit:
            shared, first = shared[-later.limit :], later.stop - later.limit
        return Log(first, later.stop, shared, later.limit)


@dataclass(frozen=True)
class Carried:
    """One environment's carried state, or an update of it. In an update, `None` is no change.

    Attributes:
        values: The attributes that affect results.
        records: Those of wrappers that only record, such as `Monitor`.
        logs: Such wrappers' lists of past episodes, and the text of their files.
    """

    values: Values | None = None
    records: Values | None = None
    logs: dict[str, Log] = field(default_factory=dict)

    def followed_by(self, update: "Carried") -> "Carried":
        logs = dict(self.logs)
        for label, log in update.logs.items():
            logs[label] = logs[label].followed_by(log) if label in logs else log
        return Carried(
            self.values if update.values is None else update.values,
            self.records if update.records is None else update.records,
            logs,
        )


class Borrowed(NamedTuple):
    """What an episode that came from a snapshot has in place of its environment's own state."""

    values: Values
    had_ended: bool
    """Whether it was over when the snapshot was taken."""


def attribute_of(label: str) -> str:
    """Return the name of the layer's own attribute in a label."""
    return label.split(".")[1]
