"""Checks that a pool's environments can share a batch, and finds the batch's spaces."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from gymnasium import Space
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from stepwell._buffers.tree import Tree
from stepwell._errors import error_of
from stepwell._pool.options import PoolOptions
from stepwell._protocol.replies import Description


@dataclass
class Spaces:
    """Holds a pool's spaces, for one environment and for a batch of all.

    A batch's spaces are made on first use, since they can take several times the batch's memory.
    """

    single_observation: Space[Any]
    single_action: Space[Any]
    reward: Space[Any] | None
    """The space of one environment's reward, if rewards are vectors."""
    descriptions: list[Description]
    observation_mode: Any

    @property
    def of_rows(self) -> tuple[Space[Any], Space[Any], Space[Any] | None]:
        """Return the spaces of a row's observation, action and reward.

        For a multi-agent environment, `AgentSpaces` defines them.
        """
        if agent_spaces := self.descriptions[0].agent_spaces:
            return agent_spaces.row_spaces()
        return self.single_observation, self.single_action, self.reward

    @cached_property
    def observation(self) -> Space[Any]:
        if isinstance(self.observation_mode, tuple):
            given: Space[Any] = self.observation_mode[0]
            return given
        if self.observation_mode == "same":
            return batch_space(self.single_observation, len(self.descriptions))
        owners = [each.agent_spaces or each for each in self.descriptions]
        return batch_differing_spaces([owner.observation_space for owner in owners])

    @cached_property
    def action(self) -> Space[Any]:
        return batch_space(self.single_action, len(self.descriptions))


def agree_on_spaces(descriptions: list[Description], options: PoolOptions) -> Spaces:
    """Return the pool's spaces, or raise if its environments differ more than the options allow."""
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
        if mode == "same" and space is not single and space != single:
            advice = '. If only their bounds differ, pass observation_mode="different"'
            raise _mismatch("observation spaces", env_id, space, single, advice)
        if mode != "same" and not is_space_dtype_shape_equiv(space, single):
            raise _mismatch("observation spaces' shapes or dtypes", env_id, space, single)
        actions = description.action_space
        if actions is not first.action_space and actions != first.action_space:
            raise _mismatch("action spaces", env_id, actions, first.action_space)
        if options["vector_rewards"]:
            _check_reward_space(env_id, description.reward_space, first.reward_space)

    if agent_spaces := first.agent_spaces:
        own = agent_spaces.observation_space, agent_spaces.action_space, agent_spaces.reward_space
        return Spaces(*own, descriptions, mode)
    reward = first.reward_space if options["vector_rewards"] else None
    return Spaces(single, first.action_space, reward, descriptions, mode)


def agree_on_shapes(descriptions: list[Description], options: PoolOptions) -> Spaces:
    """Return the pool's spaces, taking environment 0's where others differ in bounds or dtypes."""
    first = descriptions[0]
    if first.multi_agent:
        return agree_on_spaces(descriptions, options)
    names = ["action_space"] + ["observation_space"] * (options["observation_mode"] == "same")
    alike = []
    for env_id, description in enumerate(descriptions):
        expected = {name: getattr(first, name) for name in names}
        for name, space in expected.items():
            own = getattr(description, name)
            if not description.multi_agent and _shapes(own) != _shapes(space):
                raise _mismatch(f"{name.replace('_', ' ')}s' shapes", env_id, own, space)
        alike.append(replace(description, **expected))
    return agree_on_spaces(alike, options)


def _shapes(space: Space[Any]) -> dict[tuple[Any, ...], tuple[int, ...] | None]:
    return {leaf.path: leaf.shape for leaf in Tree(space).leaves}


def _agents(description: Description) -> Any:
    """Return the possible agents: `()` if they are not named, and `False` for a single agent."""
    return (
        description.agent_spaces.agents
        if description.agent_spaces
        else description.multi_agent and ()
    )


def _check_reward_space(env_id: int, space: Space[Any] | None, first: Space[Any] | None) -> None:
    if space is None or first is None:
        raise ValueError(f"vector_rewards needs a reward_space, and environment {env_id} has none")
    if (space.shape, space.dtype) != (first.shape, first.dtype):
        raise _mismatch("reward spaces' shapes or dtypes", env_id, space, first)


def _mismatch(what: str, env_id: int, own: Any, expected: Any, advice: str = "") -> Exception:
    return error_of(
        (RuntimeError, AssertionError),  # The second is that of Gymnasium 1.2's SyncVectorEnv.
        f"the {what} differ: environment {env_id} has {own} where {expected} was expected{advice}",
    )
