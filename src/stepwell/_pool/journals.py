"""The caller's copy of each shard's journal, which outlives the worker."""

from collections.abc import Iterable
from typing import Any

from gymnasium.vector import AutoresetMode

from stepwell._pool.line import Ticket
from stepwell._pool.selection import Layout
from stepwell._schema.actions import ActionCodec
from stepwell._schema.table import Schema, Table
from stepwell._shard.incident import Attempt, Incident, reconstruct
from stepwell._shard.journal import Episode, Journal, Start
from stepwell._shard.messages import Failure, Rules, read_raw_step
from stepwell._shard.settings import Setting
from stepwell._shard.slot import History, episode_seed
from stepwell._supervisor.deadlines import Stage


class Journals:
    def __init__(
        self, layout: Layout, schema: Schema, buffer: memoryview, histories: list[History]
    ) -> None:
        self._layout = layout
        self._histories = histories
        self._codec = ActionCodec(schema.action_space)
        self._journals = [
            Journal(Table(schema, buffer, block), schema, block.start, warns=True)
            for block in layout.blocks
        ]

    def note(self, ticket: Ticket) -> None:
        """Takes in a request that has been served."""
        request, share = ticket.request, ticket.share
        if request[0] == "step":
            self._journals[share.worker].note_step(share.subset, _actions_of(ticket))
        elif request[0] == "reset":
            rows = share.subset or range(len(share.env_ids))
            self._journals[share.worker].note_options(rows, request[4])

    def note_setting(self, env_id: int, setting: Setting) -> None:
        journal, row = self._place(env_id)
        journal.note_setting(row, setting, self._histories[env_id].settings)

    def adopt(self, env_id: int, episode: Episode) -> None:
        journal, row = self._place(env_id)
        journal.adopt(row, episode)

    def episodes(self, env_ids: Iterable[int]) -> dict[int, Episode | str]:
        """For each, its running episode or the reason why there is none."""
        wanted = set(env_ids)
        found: dict[int, Episode | str] = {}
        for block, journal in zip(self._layout.blocks, self._journals, strict=True):
            settings = {e - block.start: self._histories[e].settings for e in block if e in wanted}
            found |= {block[row]: own for row, own in journal.episodes(settings).items()}
        return found

    def incident(self, failure: Failure, ticket: Ticket, table: Table, rules: Rules) -> Any:
        """Of a death or hang while `ticket` was served. The table must have been rolled back."""
        env_id, request = failure.env_id, ticket.request
        if env_id not in ticket.share.env_ids or request[0] not in ("step", "reset"):
            return None
        assert env_id is not None
        position, history = ticket.share.env_ids.index(env_id), self._histories[env_id]
        actions, seed, options = [], None, None
        if request[0] == "reset":
            seed, options = request[3][position], request[4][position]
        elif rules.autoreset_mode is not AutoresetMode.NEXT_STEP or failure.stage is Stage.STEP:
            actions = [list(self._codec.unpack(_actions_of(ticket)))[position]]
        if rules.seeds_by_episode and history.root_seed is not None:
            episode = int(table.episodes[env_id]) + 1 if seed is None else 0
            seed = episode_seed(history.root_seed, env_id, episode)
        reset = None if failure.stage is Stage.STEP else Start(seed, None, options)
        journal, row = self._place(env_id)
        found: Incident | str = reconstruct(journal, row, history.settings, Attempt(actions, reset))
        return found

    def _place(self, env_id: int) -> tuple[Journal, int]:
        worker = self._layout.worker_of[env_id]
        return self._journals[worker], env_id - self._layout.blocks[worker].start


def _actions_of(ticket: Ticket) -> Any:
    return (ticket.request if len(ticket.request) > 1 else read_raw_step(ticket.payload))[2]
