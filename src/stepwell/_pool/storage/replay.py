"""Runs the episode of a failure file again, for `stepwell.replay` and the command of that name."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

from stepwell._buffers.table import Schema
from stepwell._errors import ReplayError
from stepwell._pool.storage import archive, carried, failure_file
from stepwell._pool.storage.failure_file import FailureFile
from stepwell._protocol.carried import Carried
from stepwell._protocol.deadlines import Stage
from stepwell._protocol.payloads import ByReference
from stepwell._worker.envs.builder import Builder
from stepwell._worker.envs.carry import layers
from stepwell._worker.envs.global_generators import GlobalGenerators
from stepwell._worker.envs.instance import bring_up_to_date
from stepwell._worker.recovery.replayer import Replayer, divergence


def replay(path: archive.FilePath, env_fn: Callable[[], Any]) -> None:
    """Run the episode of a file in `failure_dir` again, up to and including the call that failed.

    It runs in this process, with no deadline, so a debugger or a test meets what the environment
    raises. It returns if the failure does not happen again. As in a worker, the environment gets
    its own stream of the global random generators, so their state in this process is replaced.

    Args:
        path: The failure file.
        env_fn: The factory of the environment that failed, with all its wrappers.

    Raises:
        ValueError: The file can't be used.
        ReplayError: Nothing failed, but the episode had other results than those recorded.
    """
    from stepwell._worker.envs.blocking import blocking  # It imports asyncio, which is slow.

    with closing(Rerun(failure_file.read(path), partial(blocking, env_fn))) as rerun:
        same = rerun.run_up_to_failure(lambda stage: None)
        rerun.make_failing_call(lambda stage: None)
    if not same:
        reason = divergence(len(rerun.reproducer.episode.actions))
        error = ReplayError(f"nothing failed, but this is another episode than in {path}: {reason}")
        error.reasons = {0: reason}
        raise error


class Rerun:
    """Builds an environment, and repeats a failure file's calls on it.

    Its methods call `before` with the stage of each call that they are about to make.
    """

    def __init__(self, stored: FailureFile, env_fn: Callable[[], Any]) -> None:
        self.reproducer, self._stored = stored.reproducer, stored
        builder = Builder(stored.vector_rewards, GlobalGenerators())
        self.instance = builder(0, ByReference(env_fn), 0)

    def run_up_to_failure(self, before: Callable[[Stage], None]) -> bool:
        """Make the calls before the one that failed. Return whether they went as recorded."""
        own, episode = self.instance.describe(), self.reproducer.episode
        rewards = own.reward_space if self._stored.vector_rewards or own.multi_agent else None
        self._replayer = Replayer(Schema(1, own.observation_space, own.action_space, rewards))
        initial, _ = self.instance.carry(layers.take, layers.Take((), {}))
        with archive.blaming(self._stored.path):
            carried.require_fixed_forms(self.reproducer.carried, initial)
        for setting in episode.settings:
            before(Stage.RESET)
            bring_up_to_date(self.instance, [setting])
        self.instance.carry(layers.put, layers.Put(Carried(self.reproducer.carried)))
        return episode.digest is None or self._replayer.run(self.instance, episode, before)

    def make_failing_call(self, before: Callable[[Stage], None]) -> bool:
        """Make the call that failed. Return `True`, which `pdb.runcall` doesn't if it is quit."""
        instance, reproducer, buffers = self.instance, self.reproducer, self._replayer.buffers
        if reproducer.episode.digest is None:  # Its own reset is what failed.
            self._replayer.run(instance, reproducer.episode, before)
        # The results are written as a pool writes them, since that may be what failed.
        for action in reproducer.actions:
            before(Stage.STEP)
            self._replayer.step(instance, action)
        if reproducer.resets:
            before(Stage.RESET)
            buffers.observations.write(0, instance.reset(None, reproducer.reset_options)[0])
        return True

    def close(self) -> None:
        self.instance.close()
