"""After each step or reset of a block, brings its episode statistics and its journal up to date."""

from collections.abc import Collection
from typing import Any

from stepwell._schema.actions import PackedActions
from stepwell._schema.digest import Digest
from stepwell._schema.episode_totals import EpisodeTotals
from stepwell._schema.table import Schema, Table
from stepwell._shard.journal import Journal
from stepwell._shard.messages import Parcel, Rules
from stepwell._shard.slot import Slot

_ALL = slice(None)


class Bookkeeper:
    def __init__(
        self, slots: list[Slot], table: Table, schema: Schema, rules: Rules, journal: Journal | None
    ) -> None:
        self.begun: list[int] = []
        """The rows that have been reset during this request."""
        self._slots = slots
        self._rewards = table.rewards.array
        self._roster = schema.roster
        self._totals = EpisodeTotals(table.columns, rules.discount) if schema.with_totals else None
        self._journal = journal
        if journal:
            self._digest = Digest(table)
            self._steps = table.columns["steps"]
            self._ones = self._steps * 0 + 1  # Adding an array is faster than adding a number.

    def after_step(self, subset: list[int] | None, actions: PackedActions) -> None:
        if self._journal:
            if subset is None:
                self._steps += self._ones
            else:
                self._steps[subset] += 1
            self._digest.update(subset, self.begun)
            for row in self.begun:
                self._journal.begin(row, *self._slots[row].start, False)
            self._journal.note_step(subset, actions)

    def after_reset(self, subset: list[int] | None, options: list[Parcel | None]) -> None:
        if self._journal:
            given = dict(zip(subset or range(len(self._slots)), options, strict=True))
            self._digest.update(subset, self.begun)
            for row in self.begun:
                self._journal.begin(row, *self._slots[row].start, given[row] is not None)
            self._journal.note_options(given, options)

    def finish(
        self, subset: list[int] | None, fillers: list[int], ended: Collection[int], infos: Any
    ) -> None:
        """Adds the summaries of episodes that ended to `infos`, which is by row."""
        if totals := self._totals:
            totals.add(subset or _ALL, self._rewards[subset or _ALL], fillers)
            for row in ended if subset is None else [row for row in subset if row in ended]:
                if summary := totals.finish(row):
                    if self._roster:
                        for key in ("r", "dr"):
                            summary[key] = self._roster.split_rewards(summary[key], cast=False)
                    infos[row] = {**(infos.get(row) or {}), "episode": summary}
            for row in self.begun:
                totals.begin(row)
        self.begun.clear()
