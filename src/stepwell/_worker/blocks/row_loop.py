"""The loop that steps rows and writes their results. `_native/row_loop.c` does the same in C."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from stepwell._buffers.info_records import RecordWriter
from stepwell._protocol.status import ACTIVITY
from stepwell._worker.blocks.writer import BufferWriter

Transition: TypeAlias = tuple[Any, Any, Any, Any, Any]
StepFunction: TypeAlias = Callable[[Any], Transition]


class RowHandler(Protocol):
    """Does for the loop all that is not a usual step."""

    def step_failed(self, row: int, raised: BaseException) -> Transition:
        """Return a transition in place of one that raised, or raise to end the loop."""

    def end(
        self, row: int, observation: Any, terminated: Any, truncated: Any, info: Any
    ) -> tuple[Any, Any]:
        """Write the end of an episode, and return the observation and info that the row shows."""

    def write_reward(self, row: int, reward: Any) -> None:
        """Write a reward that the row's fast view refused, or report why it does not fit."""

    def write_observation(self, row: int, observation: Any) -> None:
        """Write an observation that the row's fast view refused, or report why it does not fit."""

    def unpacked(self, result: Any) -> Transition:
        """Return the five parts of a step's result, or raise as unpacking them does. For C."""


def step_rows(
    rows: Iterable[int],
    actions: Iterable[Any],
    steps: Sequence[StepFunction] | Mapping[int, StepFunction],
    words: Any,
    out: BufferWriter,
    record_writer: RecordWriter,
    handler: RowHandler,
    /,
) -> None:
    """Call `steps[row]` with each row's action, and write the results to `out`.

    The status `words` show which row is running.
    """
    observations, rewards, scalar = out.observations, out.rewards, out.scalar_rewards
    records, has_record = out.records, out.has_record
    for row, action in zip(rows, actions):  # noqa: B905
        words[ACTIVITY] = row
        try:
            observation, reward, terminated, truncated, info = steps[row](action)
            going_on = not (terminated or truncated)
        except BaseException as raised:
            observation, reward, terminated, truncated, info = handler.step_failed(row, raised)
            going_on = not (terminated or truncated)
        try:
            if scalar:
                rewards[row] = reward
            else:
                rewards[row][:] = reward
        except Exception:
            handler.write_reward(row, reward)
        if not going_on:
            observation, info = handler.end(row, observation, terminated, truncated, info)
        try:
            observations[row][:] = observation
        except Exception:
            handler.write_observation(row, observation)
        if info and record_writer.write(records[row], info):
            has_record[row] = True
        elif info or has_record[row]:
            out.keep_info(row, info)
