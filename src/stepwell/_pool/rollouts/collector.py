"""Starts a pool's rollouts where their policy is to run, and turns their ends into results."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Literal, TypeAlias

from gymnasium.vector import AutoresetMode

from stepwell._backends.handle import Future
from stepwell._backends.inline import InlineBackend
from stepwell._buffers.agents import Agents
from stepwell._buffers.table import Schema
from stepwell._errors import name_environments
from stepwell._pool.partition import EnvSubset
from stepwell._pool.rollouts import sources
from stepwell._pool.rollouts.future import RolloutFuture
from stepwell._pool.rollouts.in_caller import CallerRun
from stepwell._pool.rollouts.rollout import MultiAgentRollout, Rollout
from stepwell._pool.rollouts.steps import RecordedSteps
from stepwell._pool.worker_group import WorkerGroup
from stepwell._protocol.commands import Collect

Policy: TypeAlias = Callable[..., Any]
PolicyIn: TypeAlias = Literal["workers", "caller"]
Finish: TypeAlias = Callable[[float | None], Rollout]
"""Waits for a rollout, for at most some seconds, and returns it. It may be called again."""


class Collector:
    """Each method checks its arguments before any step. Call it, and its result, in the guard."""

    def __init__(self, group: WorkerGroup, schema: Schema, agents: Agents | None) -> None:
        self._group, self._schema, self._agents = group, schema, agents
        backend = group.subworkers.inner if group.subworkers else group.backend
        self._has_workers = not isinstance(backend, InlineBackend)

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
        check_policy_in(place)
        steps = whole_number(steps, "steps")
        if groups is not None:
            if place != "caller":
                raise ValueError('groups needs policy_in="caller"')
            subset = subset.joined(whole_number(groups, "groups"))
        whole, travels = self._prepare(subset, steps), self._has_workers and place == "workers"
        each = sources.policy_sources(policy, steps, subset, inputs, state, self._agents, travels)
        return self._start(subset, whole, each, travels)

    def step_many(self, subset: EnvSubset, actions: Any) -> Finish:
        each = sources.action_sources(actions, self._schema, subset, self._agents)
        return self._start(subset, self._prepare(subset, len(each[0])), each, self._has_workers)

    def _prepare(self, subset: EnvSubset, steps: int) -> RecordedSteps:
        group = self._group
        if group.config.autoreset_mode is AutoresetMode.DISABLED:
            raise ValueError(
                "a rollout goes on past the ends of episodes, so it needs "
                'autoreset_mode="NextStep" or "SameStep"'
            )
        if group.states.need_reset:
            group.states.check_steppable(subset.env_ids, group.being_reset())
        return RecordedSteps(self._schema, subset, steps, group.states.records)

    def _start(
        self, subset: EnvSubset, whole: RecordedSteps, each: Sequence[Any], in_workers: bool
    ) -> Finish:
        by_part = zip(subset.parts, each, strict=True)
        commands = [Collect(part.rows, range(whole.steps), source) for part, source in by_part]
        run = self._in_workers if in_workers else self._in_caller
        wait = run(subset, whole, commands)
        result = cache(lambda: self._rollout(whole))

        def finish(timeout: float | None) -> Rollout:
            if error := wait(timeout):
                raise error
            return result()

        return finish

    def _in_workers(
        self, subset: EnvSubset, whole: RecordedSteps, commands: list[Collect]
    ) -> Callable[[float | None], BaseException | None]:
        group = self._group
        futures: list[Future] = [
            RolloutFuture(steps, command, group.backend.encode(command))
            for steps, command in zip(whole.blocks, commands, strict=True)
        ]
        group.submit(futures)

        outcomes: list[BaseException | None] = []

        def wait(timeout: float | None) -> BaseException | None:
            # With a timeout the caller sleeps at once, and leaves its core to a worker.
            failure = group.wait(futures, math.inf if timeout is None else timeout)
            if not outcomes:
                steps_taken = [len(block.actions) for block in whole.blocks]
                outcomes.append(self._outcome(subset, whole, failure, steps_taken))
            return outcomes[0]

        return wait

    def _in_caller(
        self, subset: EnvSubset, whole: RecordedSteps, commands: list[Collect]
    ) -> Callable[[float | None], BaseException | None]:
        self._group.wait_for_writes(subset)
        self._group.states.check_steppable(subset.env_ids, ())
        run = CallerRun(self._group, whole, commands)
        try:
            failure = run.run()
        except BaseException as interruption:
            _note_progress(interruption, whole, run.steps_taken())
            raise
        error = self._outcome(subset, whole, failure, run.steps_taken())
        return lambda timeout: error

    def _outcome(
        self,
        subset: EnvSubset,
        whole: RecordedSteps,
        failure: BaseException | None,
        steps_taken: list[int],
    ) -> BaseException | None:
        """Return the error that a rollout ends with: an environment's, or else the policy's."""
        if failure:
            self._group.states.require_reset(subset.env_ids, failure)  # Their results are lost.
            return failure
        for block in whole.blocks:
            if block.error:
                _note_progress(block.error, whole, steps_taken)
                return block.error
        return None

    def _rollout(self, whole: RecordedSteps) -> Rollout:
        if self._agents is None:
            return Rollout(whole)
        same_step = self._group.config.autoreset_mode is AutoresetMode.SAME_STEP
        return MultiAgentRollout(whole, self._agents, same_step)


def check_policy_in(place: str) -> None:
    if place not in ("workers", "caller"):
        raise ValueError(f'policy_in must be "workers" or "caller", not {place!r}')


def whole_number(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be a whole number from {least} up, not {value!r}")
    return int(value)


def _note_progress(error: BaseException, whole: RecordedSteps, steps_taken: list[int]) -> None:
    """Say on an error how far each environment got, in words and as `steps_taken`."""
    by_count: dict[int, list[int]] = {}
    for block, count in zip(whole.blocks, steps_taken, strict=True):
        by_count.setdefault(count, []).extend(block.part.env_ids)
    told = "; ".join(f"{name_environments(ids)} took {count}" for count, ids in by_count.items())
    with suppress(AttributeError):  # A frozen exception.
        error.steps_taken = {it: count for count in by_count for it in by_count[count]}  # type: ignore[attr-defined]
        error.add_note(f"This ended a rollout of {whole.steps} steps, of which {told}.")
