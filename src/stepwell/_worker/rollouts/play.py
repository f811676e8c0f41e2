"""Plays on episodes in a worker: the ordinary step, many times, but never past an episode's end."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stepwell._buffers.actions import ActionCodec, PackedActions
from stepwell._buffers.agents import Agents, acting_masks, fold_actions
from stepwell._buffers.copying import copy_value
from stepwell._buffers.tree import Tree
from stepwell._protocol.commands import Play, Step
from stepwell._protocol.failures import FailureAction
from stepwell._protocol.replies import Event, Failure, Played
from stepwell._protocol.status import ACTIVITY, IDLE, IN_POLICY, ROLLOUT_STEP, STOP_ROLLOUTS, Status
from stepwell._worker.attachment import Attachment
from stepwell._worker.envs.exits import as_failure
from stepwell._worker.rollouts.actors import actions_of, open_policy
from stepwell._worker.rollouts.chunks import Chunks
from stepwell._worker.rollouts.success import either, success_in

NEW_LIFE = "stepwell_new_life"
"""A key for a step's info, which makes `Pool.send_play` tell the policy that an episode starts.

The episode itself goes on. A wrapper sets the key where a recurrent policy was trained to clear its
state, as after a lost life in an Atari game.
"""


class Player:
    """Runs `Play` commands. It keeps the policy between them, with whatever that remembers."""

    def __init__(
        self,
        attachment: Attachment,
        first_env_id: int,
        status: Status,
        events: list[Event],
        before_policy: Callable[[], None],
    ) -> None:
        self._out, self._first_env_id = attachment.out, first_env_id
        self._tree = Tree(attachment.schema.action_space)
        self._codec = ActionCodec(attachment.schema.action_space)
        self._block, self._words, self._events = attachment.block, status.words, events
        self._before_policy = before_policy
        self._policy: Callable[..., Any] | None = None
        self._agents: Agents | None = None
        self._infos: dict[int, Any] = {}
        self._successes: dict[int, bool | None] = {}
        self._last_infos: dict[int, Any] = {}

    def play(self, command: Play) -> Played:
        rows = list(command.rows or self._out.all_rows)
        self._successes, self._last_infos = dict.fromkeys(rows), {}
        if command.chunks:
            self._take_chunks(rows, command.chunks.open())
        elif not (self._policy or self._out.buffers.episode_start[rows].all()):
            # A worker that has never had the policy has these episodes from one that was lost.
            lost = [row for row in rows if not self._out.episode_start[row]]
            self._last_infos = {row: {"env_failure": "its worker was lost"} for row in lost}
        elif self._policy or command.source:
            self._follow_policy(rows, command)
        self._words[ACTIVITY] = IDLE
        return Played(
            [self._successes[row] for row in rows],
            [self._last_infos.get(row) for row in rows],
            self._out.buffers.observations.read_variable(rows),
            self._policy is not None,
        )

    def _follow_policy(self, rows: list[int], command: Play) -> None:
        """Step until an episode ends, so that the pool can give its environment the next."""
        while not (self._last_infos or self._must_stop()):
            self._words[ACTIVITY] = IN_POLICY
            try:
                if command.source and not self._policy:
                    self._policy = open_policy(command.source, 0)
                    self._agents = command.source.agents
                chosen = self._choose(rows, command.is_chunked)
            except BaseException as raised:
                self._events.append(Failure(None, None, as_failure(raised)))
                return
            if isinstance(chosen, Chunks):
                self._take_chunks(rows, chosen)
            else:
                self._take_step(rows, chosen)

    def _choose(self, rows: list[int], is_chunked: bool) -> Chunks | PackedActions:
        buffers, agents = self._out.buffers, self._agents
        obs = buffers.observations.read(rows, True)
        obs = agents.observations(obs)[0] if agents else obs
        env_ids = np.array(rows) + self._first_env_id
        assert self._policy is not None
        self._before_policy()
        actions = actions_of(self._policy(obs, env_ids, buffers.episode_start[rows]))
        if is_chunked:
            return Chunks.checked(actions, self._tree, len(rows))
        if agents:
            actions = fold_actions(
                agents,
                actions,
                env_ids.tolist(),
                lambda: acting_masks(agents, buffers, rows, False),
            )
        return self._codec.pack(actions, len(rows), [slice(None)])[0]

    def _take_chunks(self, rows: list[int], chunks: Chunks) -> None:
        """Take each row's chunk, up to the end of its episode or of a life."""
        starts = self._out.episode_start
        for step in range(chunks.length):
            positions = [
                at
                for at, row in enumerate(rows)
                if row not in self._last_infos and not (step and starts[row])
            ]
            if not positions or self._must_stop():
                return
            actions = chunks.packed(step, positions, self._tree, self._codec)
            self._take_step([rows[at] for at in positions], actions)

    def _take_step(self, rows: list[int], actions: PackedActions) -> None:
        out = self._out
        self._words[ROLLOUT_STEP] += 1  # So that each step has a deadline of its own.
        self._infos = {}
        is_whole = len(rows) == len(out.all_rows)
        self._block.step(Step(None if is_whole else rows, actions), out, self._watch)
        for row in rows:
            if out.terminated[row] or out.truncated[row]:
                # The block has added to the latter, which lacks what fitted the table.
                self._last_infos[row] = {**self._infos.get(row, {}), **out.infos.get(row, {})}

    def _watch(self, row: int, step: Callable[[Any], Any], action: Any) -> Any:
        """Make one environment's step, and note what its info says."""
        transition = step(action)
        _, _, terminated, truncated, info = transition
        if info:
            self._successes[row] = either(self._successes[row], success_in(info))
            if terminated or truncated:
                self._infos[row] = copy_value(info)
            elif NEW_LIFE in info:
                self._out.episode_start[row] = True
                self._out.flagged.add(row)
        return transition

    def _must_stop(self) -> bool:
        return bool(self._words[STOP_ROLLOUTS]) or any(
            type(it) is Failure and it.action is FailureAction.RAISE for it in self._events
        )
