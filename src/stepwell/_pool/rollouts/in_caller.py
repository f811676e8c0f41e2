"""Runs a rollout's policy in the calling process, which serves each group of workers in turn."""

from itertools import chain
from typing import Any

from stepwell._backends import signals
from stepwell._backends.handle import Future
from stepwell._buffers import packed_infos
from stepwell._buffers.actions import PackedActions, slice_of
from stepwell._pool.batch import overflows_of
from stepwell._pool.partition import compact
from stepwell._pool.rollouts.steps import BlockSteps, RunningRollout
from stepwell._pool.worker_group import WorkerGroup
from stepwell._protocol.commands import Run, Step
from stepwell._protocol.replies import Overflow
from stepwell._worker.rollouts.actors import actor_for, lendable
from stepwell._worker.rollouts.segments import SegmentBuilder


class _GroupRun:
    """Does for some workers, with commands for each step, what a worker does for a `Run`."""

    futures: list[Future]
    _actions: PackedActions

    def __init__(
        self, group: WorkerGroup, rollout: RunningRollout, steps: BlockSteps, command: Run
    ) -> None:
        table, where = group.states.table, compact(steps.part.env_ids)
        self._group, self._steps, self._length = group, steps, rollout.steps
        self._parts = group.partition.select(steps.part.env_ids).parts
        self._count = len(steps.part.env_ids)
        self._actor = actor_for(command, rollout.schema, table.buffers, where)
        save = rollout.store.saver(table, where, steps.positions)
        self._builder = SegmentBuilder(command, self._actor, table, where, save)
        self.sent = 0

    def is_ready(self) -> bool:
        """Return whether the step is done, or has failed."""
        return all([it.done for it in self.futures]) or any([it.error for it in self.futures])

    def send(self) -> bool:
        """Choose and send the next step, and return whether there was one."""
        if self.sent == self._length:
            return False
        try:
            self._actions = signals.run_environment(self._actor.act, self.sent)
            lent, self.futures = lendable(self._actions), []
            for part in self._parts:
                own = slice_of(lent, part.positions[0], part.positions[-1] + 1, self._count)
                command = Step(part.rows, own)
                self.futures.append(Future(part, command, self._group.backend.encode(command)))
        except Exception as error:
            self._steps.error = error
            return False
        self._group.submit(self.futures)
        self.sent += 1
        return True

    def record(self) -> None:
        self._builder.add(self._actions, self._overflow())
        if self.sent == self._length:
            self._steps.add(self._builder.segment())

    def _overflow(self) -> Overflow | None:
        """Return the workers' overflows as one."""
        placed = overflows_of(self.futures)
        if len(self.futures) == 1 or not placed:
            return placed[0][1] if placed else None
        infos: list[dict[Any, Any]] = [{} for _ in range(self._count)]
        whole = Overflow([], None, {})
        for positions, overflow in placed:
            packed_infos.unpack_into([infos[at] for at in positions], overflow.infos)
            whole.finals |= {positions[index]: it for index, it in overflow.finals.items()}
        whole.infos = packed_infos.pack(infos)
        by_leaf = zip(*[it.variable_observations or [] for _, it in placed], strict=True)
        whole.variable_observations = [list(chain(*leaf)) for leaf in by_leaf] or None
        return whole


class CallerRun:
    """Steps groups of workers independently of each other, with one call of the policy for each.

    Groups that are ready together are not joined into one call. What a group is given then depends
    on no timing, not even in the last bits of a matrix product.
    """

    def __init__(self, group: WorkerGroup, rollout: RunningRollout, commands: list[Run]) -> None:
        self._group, self._blocks = group, rollout.blocks
        each = zip(rollout.blocks, commands, strict=True)
        self._runs = [_GroupRun(group, rollout, steps, command) for steps, command in each]

    def steps_taken(self) -> list[int]:
        return [run.sent for run in self._runs]

    def run(self) -> BaseException | None:
        """Take every step, or stop at the policy's error. Return an environment's error, if any."""
        running = [run for run in self._runs if self._send(run)]
        while running:
            if not any(map(_GroupRun.is_ready, running)):
                self._wait(running)
            self._group.guard.run_handlers()
            for run in list(filter(_GroupRun.is_ready, running)):
                for future in run.futures:
                    if future.error:
                        return future.error
                run.record()
                running.remove(run)
                running += [run] if self._send(run) else []
        return None

    def _send(self, run: _GroupRun) -> bool:
        return not any([block.error for block in self._blocks]) and run.send()

    def _wait(self, running: list[_GroupRun]) -> None:
        if len(running) == 1:
            self._group.wait(running[0].futures)
        else:
            self._group.wait_until(lambda: any(map(_GroupRun.is_ready, running)), None)
