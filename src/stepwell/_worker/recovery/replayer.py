"""Runs a journalled episode again, and checks that it turns out as before."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from stepwell._buffers.copying import copy_value
from stepwell._buffers.digest import Digest
from stepwell._buffers.table import Schema, Table
from stepwell._protocol.deadlines import Stage
from stepwell._protocol.state import Episode
from stepwell._worker.envs.instance import Instance


class Replayer:
    """Writes to one row of its own, so that a replay that goes wrong leaves the pool's intact."""

    def __init__(self, schema: Schema) -> None:
        own = replace(schema, num_envs=1, with_backup=False, with_finals=False, with_journal=True)
        self.table = Table.allocate(own)
        self.buffers = self.table.buffers
        self._digest = Digest(self.table)

    def run(self, instance: Instance, episode: Episode, before: Callable[[Stage], None]) -> bool:
        """Replay an episode, and return whether its results are as recorded.

        `instance` must have its settings and carried state. `before` is told of each call.
        """
        buffers, (seed, generator, options) = self.buffers, episode.start
        changes = defaultdict(list)
        for steps, setting in episode.changes:
            changes[steps].append(setting)
        before(Stage.RESET)
        instance.set_generator_state(generator)
        buffers.observations.write(0, instance.reset(seed, options)[0])
        buffers.terminated[0] = buffers.truncated[0] = False
        self._digest.update(None, [0])
        for steps in range(len(episode.actions) + 1):
            for setting in changes.pop(steps, ()):
                before(Stage.CALL)
                instance.apply(setting)
            if steps < len(episode.actions):
                before(Stage.STEP)
                self.step(instance, copy_value(episode.actions[steps]))
                self._digest.update(None, [])
        return episode.digest in (None, self._digest.values[0])

    def step(self, instance: Instance, action: Any) -> None:
        """Take one step, and write its results as a pool would."""
        buffers = self.buffers
        observation, reward, terminated, truncated, _ = instance.step(action)
        buffers.observations.write(0, observation)
        buffers.rewards.write(0, reward)
        buffers.terminated[0], buffers.truncated[0] = terminated, truncated


def divergence(steps: int) -> str:
    """Return words for a replay that gave other results."""
    return (
        f"the same reset and {steps:,} actions gave other observations, rewards or flags; if an "
        "attribute outlives its episodes, name that in carry, and if the simulator has a random "
        'generator of its own, pass seeding="episode"'
    )
