"""How a multi-agent environment's results fit the rows of a single-agent one.

With a `Roster`, the observation is a dict with an entry for every agent, blank for those absent,
and a row of `STATUS` bits. The reward is one vector: each agent's reward, then an outcome for
each. So a step's outcomes survive a same-step reset, and are zero on a filler row.

An environment that names no `possible_agents` has no roster. Its observation is a whole `Turn`,
which is pickled, and its reward the sum of its agents'.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from stepwell._schema.tree import Tree

Agent: TypeAlias = Any

STATUS = "__status__"
OBSERVED, ACTS, ALIVE = 1, 2, 4
"""Bits of a status: the observation is real; an action is wanted; the agent is in the episode."""
TOOK_PART, TERMINATED, TRUNCATED = 1, 2, 4
"""Bits of an outcome."""


class Turn(NamedTuple):
    """A step or a reset, by agent."""

    obs: dict[Agent, Any]
    statuses: dict[Agent, int]
    rewards: dict[Agent, Any]
    outcomes: dict[Agent, int]


class AnyValue(Space[Any]):
    """The space of what has no roster."""

    def contains(self, x: Any) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AnyValue)


@dataclass(frozen=True)
class Roster:
    agents: tuple[Agent, ...]
    observation_space: spaces.Dict
    action_space: spaces.Dict
    reward_space: spaces.Dict | None
    """`None` for scalar rewards."""

    def row_spaces(self) -> tuple[Space[Any], Space[Any], Space[Any]]:
        """Of the observation, action and reward of a row."""
        status = STATUS, spaces.Box(0, 7, (len(self.agents),), np.uint8)
        rewards = spaces.Box(-np.inf, np.inf, (self.outcomes.stop,), np.float64)
        return spaces.Dict([*self.observation_space.items(), status]), self.action_space, rewards

    @cached_property
    def reward_places(self) -> dict[Agent, slice]:
        places, start = {}, 0
        for agent in self.agents:
            size = math.prod(self.reward_space[agent].shape or ()) if self.reward_space else 1
            places[agent], start = slice(start, start + size), start + size
        return places

    @cached_property
    def outcomes(self) -> slice:
        start = self.reward_places[self.agents[-1]].stop
        return slice(start, start + len(self.agents))

    def split_rewards(self, vectors: NDArray[Any], cast: bool = True) -> dict[Agent, Any]:
        """Takes one vector or a batch of them."""
        if self.reward_space is None:
            return dict(zip(self.agents, vectors.T.copy(), strict=False))
        return {
            agent: vectors[..., self.reward_places[agent]]
            .reshape(vectors.shape[:-1] + (space.shape or ()))
            .astype(space.dtype if cast else np.float64)
            for agent, space in self.reward_space.items()
        }


def blank(space: Space[Any]) -> Any:
    """What stands for an absent agent's value: zeros, or `None` where values vary in size."""
    tree = Tree(space)
    return tree.join(
        [None if it.shape is None else np.zeros(it.shape, it.space.dtype) for it in tree.leaves]
    )
