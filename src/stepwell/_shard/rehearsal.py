"""Runs a journalled episode again, and checks that it turns out as before."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from stepwell._schema.digest import Digest
from stepwell._schema.snapshot import snapshot
from stepwell._schema.table import Schema, Table
from stepwell._shard.instance import Instance
from stepwell._shard.journal import Episode
from stepwell._supervisor.deadlines import Stage


class Rehearsal:
    """Has a table of one row, so that the pool's is not touched by a replay that goes wrong."""

    def __init__(self, schema: Schema) -> None:
        own = replace(schema, num_envs=1, with_backup=False, with_finals=False, with_journal=True)
        self.table = Table(own, memoryview(bytearray(own.nbytes)), range(1))
        self._digest = Digest(self.table)

    def run(self, instance: Instance, episode: Episode, before: Callable[[Stage], None]) -> bool:
        """`instance` must have `episode.settings` already. `before` is told of each call."""
        table, (seed, generator, options) = self.table, episode.start
        changes = defaultdict(list)
        for steps, setting in episode.changes:
            changes[steps].append(setting)
        before(Stage.RESET)
        instance.set_generator_state(generator)
        table.observations.write(0, instance.reset(seed, options)[0])
        table.terminated[0] = table.truncated[0] = False
        self._digest.update(None, [0])
        for steps in range(len(episode.actions) + 1):
            for setting in changes.pop(steps, ()):
                before(Stage.CALL)
                instance.apply(setting)
            if steps < len(episode.actions):
                before(Stage.STEP)
                observation, reward, *flags, _ = instance.step(snapshot(episode.actions[steps]))
                table.observations.write(0, observation)
                table.rewards.write(0, reward)
                table.terminated[0], table.truncated[0] = flags
                self._digest.update(None, [])
        return episode.digest in (None, self._digest.values[0])
