"""The wrapping in which a user's value travels to environments."""

from dataclasses import dataclass
from typing import Any, Protocol


class Payload(Protocol):
    """A user's value, as it was when it was sent. Once pickled, each opening gives a new copy."""

    def open(self) -> Any: ...


@dataclass(frozen=True)
class ByReference:
    """A payload that never leaves its process, or is inherited by a fork."""

    value: Any

    def open(self) -> Any:
        return self.value
