"""Checks that a pool's environments can share a batch, and finds the batch's spaces."""

from dataclasses import dataclass
from typing import Any

from gymnasium import Space
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from stepwell._pool.options import PoolOptions
from stepwell._shard.messages import Description


@dataclass(frozen=True)
class Spaces:
    single_observation: Space[Any]
    observation: Space[Any]
    single_action: Space[Any]
    action: Space[Any]
    reward: Space[Any] | None
    """One environment's, if rewards are vectors."""


def agree_on_spaces(descriptions: list[Description], options: PoolOptions) -> Spaces:
    first, mode, count = descriptions[0], options["observation_mode"], len(descriptions)
    single = mode[1] if isinstance(mode, tuple) else first.observation_space
    for env_id, description in enumerate(descriptions):
        if env_id and description is descriptions[env_id - 1]:
            continue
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

    if isinstance(mode, tuple):
        batched = mode[0]
    elif mode == "same":
        batched = batch_space(single, count)
    else:
        batched = batch_differing_spaces([each.observation_space for each in descriptions])
    reward = first.reward_space if options["vector_rewards"] else None
    return Spaces(
        single, batched, first.action_space, batch_space(first.action_space, count), reward
    )


def _check_reward_space(env_id: int, space: Space[Any] | None, first: Space[Any] | None) -> None:
    if space is None or first is None:
        raise ValueError(f"vector_rewards needs a reward_space, and environment {env_id} has none")
    if (space.shape, space.dtype) != (first.shape, first.dtype):
        raise _mismatch("reward spaces' shapes or dtypes", env_id, space, first)


def _mismatch(what: str, env_id: int, own: Any, expected: Any, advice: str = "") -> RuntimeError:
    return RuntimeError(
        f"the {what} differ: environment {env_id} has {own} where {expected} was expected{advice}"
    )
