"""Starts a pool's rollouts where their policy is to run, and turns their ends into results."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeAlias

from gymnasium.vector import AutoresetMode

from stepwell._backends.process.backend import ProcessBackend
from stepwell._buffers.actions import ActionCodec
from stepwell._buffers.agents import Agents
from stepwell._buffers.table import Schema
from stepwell._buffers.tree import Tree
from stepwell._errors import name_environments
from stepwell._pool.partition import EnvSubset
from stepwell._pool.rollouts import sources
from stepwell._pool.rollouts.future import RolloutFuture
from stepwell._pool.rollouts.in_caller import CallerRun
from stepwell._pool.rollouts.rollout import MultiAgentRollout, Rollout
from stepwell._pool.rollouts.steps import RecordedSteps, RunningRollout
from stepwell._pool.worker_group import WorkerGroup
from stepwell._protocol.commands import Run, StorePlace
from stepwell._util.arguments import one_of, whole_number

Policy: TypeAlias = Callable[..., Any]
PolicyIn: TypeAlias = Literal["workers", "caller"]

_MOST_UNREAD_BYTES = 16 << 20


class Finish:
    """Waits for a rollout when it is called, for at most some seconds, and returns it.

    It may be called again. It keeps the outcome, and lets go of the store for the next rollout.

    Attributes:
        futures: Those of the workers' parts, until the outcome is known.
    """

    def __init__(
        self, futures: list[Any], find: Callable[[float | None], Rollout | BaseException]
    ) -> None:
        self.futures = futures
        self._state: Any = find

    def __call__(self, timeout: float | None) -> Rollout:
        if not isinstance(self._state, Rollout | BaseException):
            self._state = self._state(timeout)
            self.futures.clear()
        if isinstance(self._state, Rollout):
            return self._state
        raise self._state


class Collector:
    """Each method checks its arguments before any step. Call it, and its result, in the guard."""

    def __init__(self, group: WorkerGroup, schema: Schema, agents: Agents | None) -> None:
        self._group, self._schema, self._agents = group, schema, agents
        self._codec, self._observations = (
            ActionCodec(schema.action_space),
            Tree(schema.observation_space),
        )
        self._files = (
            group.backend.launcher.links.store_files
            if isinstance(group.backend, ProcessBackend)
            else None
        )

    def collect(
        self,
        subset: EnvSubset,
        policy: Policy,
        steps: int,
        inputs: Any,
        state: Any,
        place: PolicyIn,
        groups: int | None,
    ) -> Finish:
        one_of(place, "policy_in", "workers", "caller")
        steps = whole_number(steps, "steps")
        if groups is not None:
            if place != "caller":
                raise ValueError('groups needs policy_in="caller"')
            subset = subset.joined(whole_number(groups, "groups"))
        travels = self._group.has_workers and place == "workers"
        running = self._prepare(subset, steps, travels, has_policy=True)
        each = sources.policy_sources(
            policy,
            steps,
            subset,
            inputs,
            state,
            self._agents,
            travels,
            bool(self._group.subworkers),
        )
        return self._start(running, each, travels)

    def step_many(self, subset: EnvSubset, actions: Any) -> Finish:
        each = sources.action_sources(actions, self._schema, self._codec, subset, self._agents)
        running = self._prepare(subset, len(each[0]), self._group.has_workers, has_policy=False)
        return self._start(running, each, self._group.has_workers)

    def _prepare(
        self, subset: EnvSubset, steps: int, in_workers: bool, has_policy: bool
    ) -> RunningRollout:
        group = self._group
        if group.config.autoreset_mode is AutoresetMode.DISABLED:
            raise ValueError(
                "a rollout goes on past the ends of episodes, so it needs "
                'autoreset_mode="NextStep" or "SameStep"'
            )
        group.states.check_steppable(subset.env_ids, group.being_reset)
        files = self._files if in_workers else None
        return RunningRollout(self._schema, subset, steps, has_policy, files)

    def _start(self, running: RunningRollout, each: Sequence[Any], in_workers: bool) -> Finish:
        commands, width, file = [], len(running.env_ids), running.file
        for block, source in zip(running.blocks, each, strict=True):
            place = (
                StorePlace(file.handle, width, block.positions, block.part_of_choices)
                if file
                else None
            )
            room = _MOST_UNREAD_BYTES * len(block.part.env_ids) // width
            steps = range(running.steps)
            commands.append(Run(block.part.rows, source, steps, place, room, is_rollout=True))
            if isinstance(source, list):
                block.actions = source
        return (self._in_workers if in_workers else self._in_caller)(running, commands)

    def _in_workers(self, running: RunningRollout, commands: list[Run]) -> Finish:
        group, each = self._group, zip(running.blocks, commands, strict=True)
        futures: list[Any] = [RolloutFuture(*it, group.backend.encode) for it in each]
        group.submit(futures)

        def wait(timeout: float | None) -> Rollout | BaseException:
            # With a timeout the caller sleeps at once, and leaves its core to a worker.
            failure = group.wait(futures, math.inf if timeout is None else timeout)
            if failure is None:
                steps_taken = [block.taken for block in running.blocks]
                return _policys_error(running, steps_taken) or self._rollout(running)
            for future in futures:
                future.abandon(group.states, failure)
            return failure

        return Finish(futures, wait)

    def _in_caller(self, running: RunningRollout, commands: list[Run]) -> Finish:
        subset = self._group.partition.select(running.env_ids)
        self._group.wait_for_writes(subset)
        self._group.states.check_steppable(subset.env_ids)
        run = CallerRun(self._group, running, commands)
        try:
            failure = run.run()
        except BaseException as interruption:
            _note_progress(interruption, running, run.steps_taken())
            raise
        if failure:
            self._group.states.require_reset(subset.env_ids, failure)  # Their results are lost.
        error = failure or _policys_error(running, run.steps_taken())
        return Finish([], lambda timeout: error or self._rollout(running))

    def _rollout(self, running: RunningRollout) -> Rollout:
        steps = RecordedSteps(running, self._group.states.records, self._observations, self._codec)
        if self._agents is None:
            return Rollout(steps)
        same_step = self._group.config.autoreset_mode is AutoresetMode.SAME_STEP
        return MultiAgentRollout(steps, self._agents, same_step)


def _policys_error(running: RunningRollout, steps_taken: list[int]) -> BaseException | None:
    error = next((block.error for block in running.blocks if block.error), None)
    if error:
        _note_progress(error, running, steps_taken)
    return error


def _note_progress(error: BaseException, running: RunningRollout, steps_taken: list[int]) -> None:
    """Say on an error how far each environment got, in words and as `steps_taken`."""
    by_count: dict[int, list[int]] = {}
    for block, count in zip(running.blocks, steps_taken, strict=True):
        by_count.setdefault(count, []).extend(block.part.env_ids)
    told = "; ".join(f"{name_environments(ids)} took {count}" for count, ids in by_count.items())
    with suppress(AttributeError):  # A frozen exception.
        error.steps_taken = {it: count for count in by_count for it in by_count[count]}  # type: ignore[attr-defined]
        error.add_note(f"This ended a rollout of {running.steps} steps, of which {told}.")
