"""What every contender steps: the same environments with the same actions."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium.vector.utils import batch_space, iterate

# Enough to look random, yet few enough that fetching an action does not miss the cache.
SAMPLED_ACTIONS = 8192
MIN_BATCHES = 16


@dataclass(frozen=True)
class Workload:
    """`num_envs` copies of one environment, and batches of random actions to cycle through.

    `env_id` and `env_kwargs` serve the peers that bring their own code for a registered id.
    """

    make_env: Callable[[], gymnasium.Env[Any, Any]]
    num_envs: int
    observation_space: gymnasium.Space[Any]
    batched_action_space: gymnasium.Space[Any]
    action_batches: list[Any]
    vector_rewards: bool
    env_id: str | None = None
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def probe(
        cls,
        make_env: Callable[[], gymnasium.Env[Any, Any]],
        num_envs: int,
        *,
        env_id: str | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
    ) -> Self:
        """Build and step one environment, to learn its spaces and the kind of its rewards."""
        env = make_env()
        if not isinstance(env, gymnasium.Env):
            raise TypeError(f"the factory returned a {type(env).__name__}, not a gymnasium.Env")
        with closing(env):
            observation_space = env.observation_space
            action_space = batch_space(env.action_space, num_envs)
            action_space.seed(0)
            num_batches = max(MIN_BATCHES, SAMPLED_ACTIONS // num_envs)
            batches = [action_space.sample() for _ in range(num_batches)]
            env.reset()
            reward: Any = env.step(next(iterate(action_space, batches[0])))[1]
        return cls(
            make_env=make_env,
            num_envs=num_envs,
            observation_space=observation_space,
            batched_action_space=action_space,
            action_batches=batches,
            vector_rewards=np.size(reward) > 1,
            env_id=env_id,
            env_kwargs=env_kwargs or {},
        )

    @property
    def env_fns(self) -> list[Callable[[], gymnasium.Env[Any, Any]]]:
        return [self.make_env] * self.num_envs

    def action_lists(self, block: slice = slice(None)) -> list[list[Any]]:
        """The batches split up as a vector env splits them; NumPy scalars stay NumPy scalars."""
        space = self.batched_action_space
        return [list(iterate(space, batch))[block] for batch in self.action_batches]
