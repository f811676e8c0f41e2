"""Checks that a pool's environments can share a batch, and finds the batch's spaces."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gymnasium import Space
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from stepwell._pool.options import PoolOptions
from stepwell._shard.messages import Description


@dataclass
class Spaces:
    """Those of a batch are made on first use, since they can be several times its size."""

    single_observation: Space[Any]
    single_action: Space[Any]
    reward: Space[Any] | None
    """One environment's, if rewards are vectors."""
    descriptions: list[Description]
    observation_mode: Any

    @property
    def of_rows(self) -> tuple[Space[Any], Space[Any], Space[Any] | None]:
        """Of a row's observation, action and reward. For several agents, see `Roster`."""
        if roster := self.descriptions[0].roster:
            return roster.row_spaces()
        return self.single_observation, self.single_action, self.reward

    @cached_property
    def observation(self) -> Space[Any]:
        if isinstance(self.observation_mode, tuple):
            given: Space[Any] = self.observation_mode[0]
            return given
        if self.observation_mode == "same":
            return batch_space(self.single_observation, len(self.descriptions))
        owners = [each.roster or each for each in self.descriptions]
        return batch_differing_spaces([owner.observation_space for owner in owners])

    @cached_property
    def action(self) -> Space[Any]:
        return batch_space(self.single_action, len(self.descriptions))


def agree_on_spaces(descriptions: list[Description], options: PoolOptions) -> Spaces:
    first, mode = descriptions[0], options["observation_mode"]
    if first.multi_agent and isinstance(mode, tuple):
        raise ValueError("multi-agent environments take observation_mode 'same' or 'different'")
    single = mode[1] if isinstance(mode, tuple) else first.observation_space
    for env_id, description in enumerate(descriptions):
        if env_id and description is descriptions[env_id - 1]:
            continue
        if _agents(description) != _agents(first):
            raise _mismatch("possible_agents", env_id, _agents(description), _agents(first))
        space = description.observation_space
        if mode == "same" and space != single:
            advice = '. If only their bounds differ, pass observation_mode="different"'
            raise _mismatch("observation spaces", env_id, space, single, advice)
        if mode != "same" and not is_space_dtype_shape_equiv(space, single):
            raise _mismatch("observation spaces' shapes or dtypes", env_id, space, single)
        if description.action_space != first.action_space:
            raise _mismatch("action spaces", env_id, description.action_space, first.action_space)
        if options["vector_rewards"]:
            _check_reward_space(env_id, description.reward_space, first.reward_space)

    if roster := first.roster:
        own = roster.observation_space, roster.action_space, roster.reward_space
        return Spaces(*own, descriptions, mode)
    reward = first.reward_space if options["vector_rewards"] else None
    return Spaces(single, first.action_space, reward, descriptions, mode)


def _agents(description: Description) -> Any:
    return description.roster.agents if description.roster else description.multi_agent and ()


def _check_reward_space(env_id: int, space: Space[Any] | None, first: Space[Any] | None) -> None:
    if space is None or first is None:
        raise ValueError(f"vector_rewards needs a reward_space, and environment {env_id} has none")
    if (space.shape, space.dtype) != (first.shape, first.dtype):
        raise _mismatch("reward spaces' shapes or dtypes", env_id, space, first)


def _mismatch(what: str, env_id: int, own: Any, expected: Any, advice: str = "") -> RuntimeError:
    return RuntimeError(
        f"the {what} differ: environment {env_id} has {own} where {expected} was expected{advice}"
    )
