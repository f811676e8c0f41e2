"""Adds up a block's episodes, for `record_episodes=True`."""

from stepwell._blocks.base import Block, Probe
from stepwell._blocks.writer import BufferWriter
from stepwell._buffers.agent_spaces import AgentSpaces
from stepwell._buffers.episode_totals import EpisodeTotals
from stepwell._protocol.commands import Reset, Step

_ALL = slice(None)


class EpisodeStatsBlock:
    """Puts the return and length of each episode that ends into its info, as `"episode"`."""

    def __init__(
        self, inner: Block, totals: EpisodeTotals, agent_spaces: AgentSpaces | None
    ) -> None:
        self._inner = inner
        self._totals = totals
        self._agent_spaces = agent_spaces

    def step(self, command: Step, out: BufferWriter, probe: Probe | None) -> None:
        self._inner.step(command, out, probe)
        self._add(command.rows, out)

    def reset(self, command: Reset, out: BufferWriter, probe: Probe | None) -> None:
        self._inner.reset(command, out, probe)
        self._add(command.rows, out)

    def _add(self, rows: list[int] | None, out: BufferWriter) -> None:
        totals = self._totals
        totals.add(rows or _ALL, out.buffers.rewards.array[rows or _ALL], out.invalid)
        for row in out.flagged if rows is None else out.flagged.intersection(rows):
            if (out.terminated[row] or out.truncated[row]) and (summary := totals.finish(row)):
                if self._agent_spaces:
                    for key in ("r", "dr"):
                        summary[key] = self._agent_spaces.split_rewards(summary[key], cast=False)
                out.add_info(row, "episode", summary)
        for row in out.begun:
            totals.begin(row)
