"""One environment whose resets happen ahead of need, in place of MiniHack's wrapper."""

import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, Unpack

import gymnasium
import numpy as np

from stepwell import Batch, Pool, PoolOptions
from stepwell._adapters.fixed_options import require_kind
from stepwell.adapting import Copies, Tree

_Env = gymnasium.Env[Any, Any]


class CachedEnvWrapper(gymnasium.Env[Any, Any]):
    """Presents several instances as one `gymnasium.Env`. While one plays, the others reset.

    The instances take their turns in order, and each episode is seeded from the last seed given
    and the episode's number, so a seeded run repeats whatever the timing.

        env = stepwell.CachedEnvWrapper([make_env] * 3)  # One plays, and two reset.
        obs, info = env.reset(seed=0)

    Args:
        envs: Built environments, which reset on threads; or factories, whose instances get a
            process each, so that resets written in Python overlap too.
        num_threads: How many built environments may reset at once.
        **options: Those in `PoolOptions`, apart from `prefetch` and `autoreset_mode`.

    Attributes:
        pool: The `Pool` underneath, which has one environment.
    """

    __module__ = "stepwell"

    def __init__(
        self,
        envs: Iterable[_Env | Callable[[], _Env]],
        num_threads: int = 2,
        **options: Unpack[PoolOptions],
    ) -> None:
        members: list[Any] = list(envs) if isinstance(envs, Iterable) else []
        self._built = [member for member in members if isinstance(member, gymnasium.Env)]
        if not members or not (len(self._built) == len(members) or all(map(callable, members))):
            raise TypeError(f"envs must be a list of environments, or of factories, not {envs!r}")
        if num_threads < 1:
            raise ValueError(f"num_threads must be at least 1, not {num_threads}")
        copies = Copies(members)
        if self._built:
            if options.setdefault("workers", 0) != 0:
                raise ValueError("built environments stay in this process; pass factories instead")
            reset_limit = threading.Semaphore(num_threads)
            copies = Copies(
                [partial(_Borrowed, env, reset_limit) for env in members], any_thread=True
            )
        given: dict[str, Any] = {"seeding": "episode", **options}
        self.pool = pool = Pool(
            [copies], prefetch=len(members) - 1, autoreset_mode="Disabled", **given
        )
        require_kind(pool, False, "use stepwell.MultiAgentVectorEnv with prefetch")
        if labels := pool.status(0).against_spares:
            pool.close()
            raise ValueError(
                f"instances that take turns can't share {', '.join(labels)}; put the wrapper that "
                "keeps it around the CachedEnvWrapper"
            )
        self.observation_space = pool.single_observation_space
        self.action_space = pool.single_action_space
        self.metadata = pool.metadata
        self.render_mode = pool.render_mode
        if pool.reward_space is not None:
            self.reward_space = pool.reward_space
        self._observations = Tree(self.observation_space)
        self._actions = Tree(self.action_space)
        self._next_seed: int | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Start the next episode, on an instance that has usually been reset ahead.

        A seed or options make this reset wait. Lasting options belong in `reset_options`.
        """
        seed = self._next_seed if seed is None else seed
        batch = self.pool.reset(seed=seed, options=options)
        self._next_seed = None
        super().reset(seed=seed)
        return self._observations.row(batch.obs, 0), batch.info_list[0]

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        is_numpy = isinstance(action, np.ndarray | np.generic)
        batch = self.pool.step(action[None] if is_numpy else self._actions.stack([action]))
        reward = batch.rewards[0] if batch.rewards.ndim > 1 else batch.rewards.item()
        flags = batch.terminated.item(), batch.truncated.item()
        return self._observations.row(batch.obs, 0), reward, *flags, batch.info_list[0]

    def seed(self, seed: int | None = None) -> list[int | None]:
        """Seed the next reset, and through it every later one."""
        self._next_seed = seed
        return [seed]

    def render(self) -> Any:
        return self.pool.render()[0]

    def close(self) -> None:
        """Close the pool and every built environment, even if one of them raises."""
        with ExitStack() as closing:
            while self._built:
                closing.callback(self._built.pop().close)
            self.pool.close()

    def _go_on_from(self, restored: Batch) -> Any:
        """Return the observation of the episode that the pool has restored."""
        return self._observations.row(restored.obs, 0)


class _Borrowed(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Wraps a built environment, to limit how many reset at once and to keep it open.

    It can't be built again, so the pool must not close it after a failure.
    """

    def __init__(self, env: _Env, reset_limit: threading.Semaphore) -> None:
        super().__init__(env)
        self._reset_limit = reset_limit

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        with self._reset_limit:
            return self.env.reset(**arguments)

    def close(self) -> None:
        """Do nothing: `CachedEnvWrapper.close` closes the environment."""
