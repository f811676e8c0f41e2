"""The interface of a block, which `SerialBlock` implements and each wrapper passes on.

A feature that acts on every step, such as the journal, is a wrapper. It runs once for a command and
not once for a row, the stepping loop knows nothing of it, and it is absent when it is off.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from stepwell._blocks.writer import BufferWriter
from stepwell._protocol.commands import Reset, Step

Probe: TypeAlias = Callable[[int, Callable[[Any], Any], Any], Any]
"""Makes one environment's call in a block's place: given `(row, function, argument)`, it must
return `function(argument)`. Wrappers pass one now and then, to time or inspect single calls."""


class Block(Protocol):
    """Some environments that are stepped together, and that write their results where told."""

    def step(self, command: Step, out: BufferWriter, probe: Probe | None) -> None: ...

    def reset(self, command: Reset, out: BufferWriter, probe: Probe | None) -> None: ...
