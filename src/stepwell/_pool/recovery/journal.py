"""Records what each environment has been given since its episode began, so as to replay that.

The table holds the start of each episode, its number of steps and its digest, which workers write.
The pool adds the actions, options and settings as it takes each reply, or when its plan ends.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from stepwell._buffers.actions import ActionCodec, PackedActions
from stepwell._buffers.table import Table
from stepwell._errors import log
from stepwell._pool.partition import Partition
from stepwell._pool.recovery.action_log import ActionLog
from stepwell._protocol.commands import BlockRows
from stepwell._protocol.payloads import Payload
from stepwell._protocol.settings import Setting, Settings
from stepwell._protocol.sizes import MAX_KEPT_BYTES
from stepwell._protocol.starts import Starts
from stepwell._protocol.state import Episode, Start

MAX_STEPS = 250_000

_TOO_LARGE = f"its episode has outgrown the journal's limit of {MAX_KEPT_BYTES >> 20} MiB"


@dataclass
class _WrittenOut:
    """An episode that settings have changed or that was adopted, less the actions in the log."""

    serial: int
    episode: Episode
    size: int = 0
    """The bytes of its settings, which are dropped once they pass the limit."""


class Journal:
    """Records a pool's running episodes, and logs each that grows too long to keep."""

    def __init__(self, table: Table, codec: ActionCodec, partition: Partition) -> None:
        self.codec = codec
        self._steps, self._digests = table.columns["steps"], table.columns["digest"]
        self._backed_up_steps = table.backups.get("steps", self._steps)
        self._starts = Starts(table.columns)
        self._blocks, self._worker_of = partition.blocks, partition.worker_of
        self._logs = [ActionLog(codec, len(block)) for block in partition.blocks]
        self._given_options: dict[int, Payload | None] = {}
        self._written_out: dict[int, _WrittenOut] = {}
        self._warned_of: dict[int, int] = {}

    def note_step(self, worker: int, rows: BlockRows, actions: PackedActions) -> None:
        """Record the actions of a step, once the table shows its results."""
        if self._logs[worker].append(rows, actions):
            self._compact(worker)

    def note_steps(self, worker: int, rows: BlockRows, steps: list[PackedActions]) -> None:
        """Record the actions of many steps, once the table shows the last of them."""
        if self._logs[worker].extend(rows, steps):
            self._compact(worker)

    def note_plain_steps(self, by_worker: list[list[PackedActions]]) -> None:
        """Record the actions of a plan's steps. The next `note_step` drops any that are old."""
        for own, steps in zip(self._logs, by_worker, strict=True):
            own.extend(None, steps)

    def note_options(self, env_ids: Iterable[int], options: Iterable[Payload | None]) -> None:
        """Record the options that the caller gave to a reset."""
        self._given_options.update(zip(env_ids, options, strict=True))

    def note_setting(self, env_id: int, setting: Setting, before: Settings) -> None:
        """Record a setting that changes a running episode. `before` are the settings until now."""
        if self._starts.obstacle(env_id) or before.obstacle:
            return
        serial = self._starts.serial(env_id)
        own = self._running(env_id) or _WrittenOut(serial, self._outline(env_id, before))
        self._written_out[env_id] = own
        if setting.method != "reset_options":
            own.episode.changes.append((int(self._steps[env_id]), setting))
            own.size += setting.size
            if own.size > MAX_KEPT_BYTES:
                own.episode.changes.clear()
                self._warn_of(env_id, _TOO_LARGE)

    def adopt(self, env_id: int, episode: Episode) -> None:
        """Go on with an episode that the table shows, and that came from a file or a snapshot."""
        own = replace(episode, changes=list(episode.changes))
        size = sum(setting.size for _, setting in own.changes)
        self._written_out[env_id] = _WrittenOut(self._starts.serial(env_id), own, size)

    def episode(self, env_id: int, settings: Settings) -> Episode | str:
        """Return an environment's running episode, or the reason why there is none."""
        if obstacle := settings.obstacle or self._obstacle(env_id):
            return obstacle
        worker = self._worker_of[env_id]
        if not self._logs[worker].is_compact:
            self._compact(worker)
        outline = self._outline(env_id, settings)
        count = int(self._steps[env_id]) - len(outline.actions)
        later = self._logs[worker].latest(env_id - self._blocks[worker].start, count)
        if len(later) < count:
            return _TOO_LARGE
        return replace(outline, actions=outline.actions + later, digest=int(self._digests[env_id]))

    def _obstacle(self, env_id: int) -> str | None:
        """Return why an environment's episode can't be replayed, or `None` if it can."""
        if obstacle := self._starts.obstacle(env_id):
            return obstacle
        if self._steps[env_id] > MAX_STEPS:
            return f"its episode has outgrown the journal's limit of {MAX_STEPS:,} steps"
        own = self._running(env_id)
        return _TOO_LARGE if own and own.size > MAX_KEPT_BYTES else None

    def _running(self, env_id: int) -> _WrittenOut | None:
        own = self._written_out.get(env_id)
        return own if own and own.serial == self._starts.serial(env_id) else None

    def _outline(self, env_id: int, settings: Settings) -> Episode:
        """Return an environment's episode, less the actions that are in the log."""
        if own := self._running(env_id):
            return own.episode
        seed, generator, were_given = self._starts.read(env_id)
        options = self._given_options.get(env_id) if were_given else settings.reset_options
        return Episode(Start(seed, generator, options), list(settings))

    def _compact(self, worker: int) -> None:
        """Drop the actions that no running episode of one worker needs."""
        block = self._blocks[worker]
        where = slice(block.start, block.stop)
        # The worker may be writing the table. If it dies, the backup is what counts.
        needs = np.maximum(self._steps[where].copy(), self._backed_up_steps[where])
        for row in np.flatnonzero(needs > MAX_STEPS).tolist():
            needs[row] = 0
            self._warn_of(block[row], self._obstacle(block[row]))
        room = [MAX_KEPT_BYTES - (own.size if own else 0) for own in map(self._running, block)]
        for row in self._logs[worker].compact(needs.tolist(), room):
            # After its last step, the backup still shows an episode that has been warned of.
            self._warn_of(block[row], _TOO_LARGE if self._steps[block[row]] == needs[row] else None)

    def _warn_of(self, env_id: int, reason: str | None) -> None:
        """Log that an environment's episode can't be replayed, once for each episode."""
        if reason and self._warned_of.get(env_id) != (serial := self._starts.serial(env_id)):
            self._warned_of[env_id] = serial
            log.warning("Environment %d can't be replayed: %s.", env_id, reason)
