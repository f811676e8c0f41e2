"""Defines how a multi-agent environment's results fit the rows of a single-agent one.

With `AgentSpaces`, the observation is a dict with an entry for every agent, blank for those absent,
and a row of `STATUS` bits. The reward is one vector: each agent's reward, then an outcome for
each. So a step's outcomes survive a same-step reset, and are zero on a filler row.

An environment that names no `possible_agents` has no such spaces. Its observation is a whole
`AgentStep`, which is pickled, and its reward the sum of its agents'.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from stepwell._buffers.tree import Tree

Agent: TypeAlias = Any

STATUS = "__status__"
OBSERVED, ACTS, ALIVE = 1, 2, 4
"""Bits of a status: the observation is real; an action is wanted; the agent is in the episode."""
TOOK_PART, TERMINATED, TRUNCATED = 1, 2, 4
"""Bits of an outcome."""


class AgentStep(NamedTuple):
    """Holds the results of one environment's step or reset, by agent."""

    obs: dict[Agent, Any]
    statuses: dict[Agent, int]
    rewards: dict[Agent, Any]
    outcomes: dict[Agent, int]


class AnyValue(Space[Any]):
    """Stands in for a space that an environment does not declare. Its values are pickled."""

    def contains(self, x: Any) -> bool:
        return True

    def sample(self, mask: Any = None, probability: Any = None) -> Any:
        raise TypeError("this environment declares no space, so there is nothing to sample from")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AnyValue)

    def __repr__(self) -> str:
        return "AnyValue()"


@dataclass(frozen=True)
class AgentSpaces:
    """Holds the spaces of each of an environment's `possible_agents`."""

    agents: tuple[Agent, ...]
    observation_space: spaces.Dict
    action_space: spaces.Dict
    reward_space: spaces.Dict | None
    """`None` for scalar rewards."""

    def row_spaces(self) -> tuple[Space[Any], Space[Any], Space[Any]]:
        """Return the spaces of a row's observation, action and reward."""
        status = STATUS, spaces.Box(0, 7, (len(self.agents),), np.uint8)
        rewards = spaces.Box(-np.inf, np.inf, (self.outcomes.stop,), np.float64)
        return spaces.Dict([*self.observation_space.items(), status]), self.action_space, rewards

    @cached_property
    def reward_places(self) -> dict[Agent, slice]:
        """Return where each agent's reward lies in a row's reward vector."""
        places, start = {}, 0
        for agent in self.agents:
            size = math.prod(self.reward_space[agent].shape or ()) if self.reward_space else 1
            places[agent], start = slice(start, start + size), start + size
        return places

    @cached_property
    def outcomes(self) -> slice:
        """Return where the agents' outcomes lie in a row's reward vector, which they end."""
        start = self.reward_places[self.agents[-1]].stop
        return slice(start, start + len(self.agents))

    def split_rewards(self, vectors: NDArray[Any], cast: bool = True) -> dict[Agent, Any]:
        """Return each agent's reward from one reward vector, or from a batch of them.

        With `cast`, vector rewards take the dtype of their space. Otherwise they stay float64.
        """
        if self.reward_space is None:
            return dict(zip(self.agents, vectors.T.copy(), strict=False))
        return {
            agent: vectors[..., self.reward_places[agent]]
            .reshape(vectors.shape[:-1] + (space.shape or ()))
            .astype(space.dtype if cast else np.float64)
            for agent, space in self.reward_space.items()
        }


def blank(space: Space[Any]) -> Any:
    """Return the value of an absent agent: zeros, or `None` where values vary in size."""
    tree = Tree(space)
    return tree.join(
        [None if it.shape is None else np.zeros(it.shape, it.space.dtype) for it in tree.leaves]
    )
