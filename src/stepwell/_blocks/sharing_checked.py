"""Shows a sample of a block's commands to the check for harm from sharing a process."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from stepwell._blocks.base import Block, Probe
from stepwell._blocks.writer import BufferWriter
from stepwell._envs.sharing.check import SharingCheck
from stepwell._protocol.commands import Reset, Step
from stepwell._protocol.replies import Event, SharingProblem


class SharingCheckedBlock:
    """Reports the first problem that `check` finds, and then checks no more."""

    def __init__(self, inner: Block, check: SharingCheck, events: list[Event]) -> None:
        self._inner = inner
        self._check = check
        self._events = events
        self._until_sample: float = 1

    def step(self, command: Step, out: BufferWriter, probe: Probe | None) -> None:
        self._until_sample -= 1
        if self._until_sample > 0:
            self._inner.step(command, out, probe)
            return
        returned: list[Any] = []
        with self._check.sampling(len(command.rows or out.all_rows)):
            self._inner.step(command, out, partial(_collect, returned, probe))
        self._until_sample = self._check.gap
        self._report(self._check.after_step(returned))

    def reset(self, command: Reset, out: BufferWriter, probe: Probe | None) -> None:
        returned: list[Any] = []
        self._inner.reset(command, out, partial(_collect, returned, probe))
        if self._until_sample < math.inf:
            self._report(self._check.after_reset(returned))

    def _report(self, problem: SharingProblem | None) -> None:
        if problem:
            self._events.append(problem)
            self._until_sample = math.inf


def _collect(
    returned: list[Any], probe: Probe | None, row: int, call: Callable[[Any], Any], argument: Any
) -> Any:
    """Make a call, and note the very objects that it returned, with the items of any dict."""
    result = probe(row, call, argument) if probe else call(argument)
    for each in result if type(result) is tuple else ():
        returned += [each, *each.values()] if type(each) is dict else [each]
    return result
