"""Presents the results of many steps, as arrays of `[step, environment, ...]`."""

import operator
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwell._buffers.agent_spaces import ACTS
from stepwell._buffers.agents import Agents, ByAgent, stack_present
from stepwell._pool.batch import Batch
from stepwell._pool.multi_agent_batch import MultiAgentBatch
from stepwell._pool.rollouts.steps import RecordedSteps
from stepwell._util.nested import map_leaves


class Rollout:
    """Holds `T` steps of `N` environments. The arrays are `[T, N, ...]`, and are yours to keep.

    Row `t` has what the policy was shown at step `t`, what it did, and what came of that.
    `rollout[t]` is the `Batch` that `step` would have returned, so its `obs` is the next one:

        rollout = pool.collect(policy, 128)
        for t, i in np.argwhere(rollout.truncated):
            final_obs = rollout[t].info_list[i]["final_obs"]  # With same-step autoreset.

    Observations and actions are nested like their spaces. Values that vary in size, such as text,
    are arrays of objects.

    Attributes:
        env_ids: The environment of each column. Read-only.
        obs: The observations before each step.
        episode_start: Whether such an observation is the first of its episode.
        rewards: As in `Batch`, and so are `terminated` and `truncated`.
        last_obs: The observations after the last step, as `[N, ...]`.
        record: By name, what the policy gave as `PolicyOutput.record`.
        state: The policy's state after the last step, to pass to the next `collect`.
    """

    __module__ = "stepwell"

    def __init__(self, steps: RecordedSteps) -> None:
        self._steps = steps
        self.env_ids = steps.env_ids
        self.episode_start: NDArray[np.bool_] = steps.columns["episode_start"][:-1]
        self.rewards: Any = steps.columns["reward"][1:]
        self.terminated: Any = steps.columns["terminated"][1:]
        self.truncated: Any = steps.columns["truncated"][1:]
        self.record = steps.record
        self.state = steps.state
        self._divide_observations(steps.nested_observations())

    def __len__(self) -> int:
        return self._steps.steps

    def __getitem__(self, step: int) -> Batch:
        if not -len(self) <= operator.index(step) < len(self):
            raise IndexError(f"there is no step {step} in a rollout of {len(self)}")
        return self._steps.batch(operator.index(step) % len(self))

    def __iter__(self) -> Iterator[Batch]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"Rollout(steps={len(self)}, env_ids={self.env_ids})"

    @cached_property
    def actions(self) -> Any:
        """The actions that the environments were given."""
        return self._steps.actions()

    @cached_property
    def valid(self) -> Any:
        """A mask of the real transitions, which are those to learn from. See `Batch.valid`."""
        return ~self._steps.columns["invalid"][1:]

    @property
    def ended(self) -> NDArray[np.bool_]:
        """A mask of the steps that ended an environment's episode."""
        columns = self._steps.columns
        ended: NDArray[np.bool_] = columns["terminated"][1:] | columns["truncated"][1:]
        return ended

    @property
    def eventful_steps(self) -> list[int]:
        """The steps at which an episode ended, or an info held more than numbers.

        Building a step's `Batch` takes time, and a loop that looks for episodes needs no others.
        """
        return self._steps.eventful_steps()

    def _divide_observations(self, frames: Any) -> None:
        self.obs = map_leaves(lambda leaf: leaf[:-1], frames)
        self.last_obs = map_leaves(lambda leaf: leaf[-1].copy(), frames)


class MultiAgentRollout(Rollout):
    """Holds a rollout of multi-agent environments, by agent as in `MultiAgentBatch`.

    `obs`, `last_obs`, `actions`, `rewards`, `terminated`, `truncated` and `valid` are dicts by
    agent, with zeros where an agent is absent. `episode_start` and `ended` are the environments'.

    Attributes:
        agent_mask: By agent, the steps that used its action. In a turn-based game, its turns.
    """

    __module__ = "stepwell"

    def __init__(self, steps: RecordedSteps, agents: Agents, same_step: bool) -> None:
        self._agents, self._same_step = agents, same_step
        super().__init__(steps)
        batches = list(self)
        for name in ("rewards", "terminated", "truncated", "valid"):
            setattr(self, name, _stack_by_agent([getattr(batch, name) for batch in batches]))

    def __getitem__(self, step: int) -> MultiAgentBatch:
        return MultiAgentBatch(super().__getitem__(step), self._agents, self._same_step)

    @cached_property
    def actions(self) -> Any:
        """By agent, the actions that the environments were given."""
        actions = self._steps.actions()
        if isinstance(actions, dict):
            return actions
        return _with_axes(_stack_by_agent(actions.ravel().tolist()), actions.shape)

    def _divide_observations(self, frames: Any) -> None:
        shape = len(self) + 1, len(self.env_ids)
        rows = map_leaves(lambda leaf: leaf.reshape(shape[0] * shape[1], *leaf.shape[2:]), frames)
        obs, statuses = (_with_axes(it, shape) for it in self._agents.observations(rows))
        super()._divide_observations(obs)
        columns = self._steps.columns
        going_on = ~(columns["terminated"] | columns["truncated"]) | self._same_step
        self.agent_mask = {it: ((statuses[it] & ACTS > 0) & going_on)[:-1] for it in statuses}


def _stack_by_agent(each: list[ByAgent]) -> ByAgent:
    agents = dict.fromkeys(agent for own in each for agent in own)
    return {agent: stack_present([own.get(agent) for own in each]) for agent in agents}


def _with_axes(rows: Any, shape: tuple[int, ...]) -> Any:
    """Divide the first axis of every leaf into steps and environments."""
    return map_leaves(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), rows)
