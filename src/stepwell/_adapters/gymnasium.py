"""Drop-in replacements for the asynchronous vector environments of Gymnasium and MO-Gymnasium."""

import multiprocessing
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, Self

import numpy as np
from gymnasium import Space
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.vector import AutoresetMode, VectorEnv
from numpy.typing import NDArray

from stepwell import Batch, PendingCall, Pool
from stepwell._adapters.env_proxy import proxies
from stepwell._adapters.fixed_options import require_kind
from stepwell._adapters.gymnasium_arguments import (
    capped_workers,
    check_given_spaces,
    masked_ids,
    split_name,
)
from stepwell._adapters.idle_threads import IdleThreads
from stepwell._adapters.logs import NotHiding
from stepwell._adapters.restart_infos import LastInfos, columns_of
from stepwell._util.arguments import one_each
from stepwell.adapting import EnvFactory, Seed, checked_factories

_Step = tuple[Any, NDArray[Any], NDArray[np.bool_], NDArray[np.bool_], dict[str, Any]]

_HOOKS = {
    "reset": ("reset_async", "reset_wait"),
    "step": ("step_async", "step_wait", "_add_info"),
    "call": ("call_async", "call_wait"),
}
"""For each method, those that Gymnasium's version calls in turn, which a subclass may override."""


class AsyncVectorEnv(VectorEnv[Any, Any, Any]):
    """Steps environments in worker processes, in place of `gymnasium.vector.AsyncVectorEnv`.

    It takes that class's arguments, and any option in `PoolOptions`:

        env_fns = [lambda: gymnasium.make("CartPole-v1")] * 8
        with stepwell.AsyncVectorEnv(env_fns, on_failure="restart") as envs:
            obs, infos = envs.reset(seed=0)
            obs, rewards, terminated, truncated, infos = envs.step(envs.action_space.sample())

    `shared_memory` and `daemon` change nothing: every space works either way, workers never
    outlive their caller, and environments may start processes. `max_concurrency` caps the
    number of workers. A custom `worker` is refused.

    After a `*_wait` times out, either wait again or make a new call, which abandons the old one.

    Attributes:
        pool: The `Pool` underneath.
    """

    __module__ = "stepwell"

    _multi_agent = False
    _other_kind = "use stepwell.MultiAgentVectorEnv"

    _in_halves: frozenset[str] = frozenset()
    """The methods that take the slower way, by `*_async` and `*_wait`, to reach an override."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._in_halves = frozenset(
            method
            for method, hooks in _HOOKS.items()
            if any(getattr(cls, hook) is not getattr(AsyncVectorEnv, hook) for hook in hooks)
        )

    def __init__(
        self,
        env_fns: Iterable[EnvFactory],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: Callable[..., Any] | None = None,
        observation_mode: str | tuple[Space[Any], Space[Any]] = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        **options: Any,
    ) -> None:
        self.closed = True  # Until there is something to close.
        if worker is not None:
            raise ValueError(
                "a custom worker speaks Gymnasium's pipe protocol, which Stepwell's workers don't; "
                "move its logic into a wrapper around each environment"
            )
        if max_concurrency is not None:
            options["workers"] = capped_workers(max_concurrency, options)
        check_given_spaces(observation_mode)
        self.env_fns = checked_factories(env_fns)
        options |= {"copy": copy, "context": context}
        options |= {"observation_mode": observation_mode, "autoreset_mode": autoreset_mode}
        self.pool = pool = self._new_pool(self.env_fns, options)
        require_kind(pool, self._multi_agent, self._other_kind)
        self.closed = False
        self.shared_memory, self.copy, self.context = shared_memory, copy, context
        self.daemon, self.observation_mode = daemon, observation_mode
        self.worker, self.max_concurrency = worker, max_concurrency
        self.num_envs = pool.num_envs
        self.autoreset_mode = pool.autoreset_mode
        self.metadata = {**pool.metadata, "autoreset_mode": pool.autoreset_mode}
        self.render_mode = pool.render_mode
        self.spec = pool.spec
        self.single_observation_space = pool.single_observation_space
        self.single_action_space = pool.single_action_space
        self.observation_space = pool.observation_space
        self.action_space = pool.action_space
        if pool.reward_space is not None:
            self.reward_space = pool.reward_space
        self._pending: str | None = None
        self._overdue = False
        self._call: PendingCall[tuple[Any, ...]]
        self._steps_in_halves = "step" in self._in_halves
        self._last_infos = LastInfos.of(pool)
        self._idle_threads = IdleThreads.of(pool)

    @cached_property  # Unlike a property, it lets a subclass assign its own.
    def envs(self) -> list[Any]:
        """A proxy for each environment, through which its attributes and methods can be used."""
        return proxies(self.pool)

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        return self.get_attr("np_random")

    def reset(
        self, *, seed: Seed = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset the environments, and return their observations and infos.

        An int seed gives environment `i` the seed `seed + i`, unless seeding is by episode; a list
        has one for each. `options={"reset_mask": mask}` resets only those that the mask selects,
        and still returns every environment's observation.
        """
        if "reset" in self._in_halves:
            self.reset_async(seed=seed, options=options)
            return self.reset_wait()
        return self._reset_result(self._start_reset(self.pool.reset, seed, options))

    def reset_async(self, seed: Seed = None, options: dict[str, Any] | None = None) -> None:
        """Start a reset, whose results `reset_wait` returns."""
        self._start_reset(self.pool.send_reset, seed, options)
        self._pending = "reset"

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        """Return the results of `reset_async`, or raise `multiprocessing.TimeoutError`."""
        return self._reset_result(self._finish("reset", self._receive, timeout))

    def step(self, actions: Any) -> _Step:
        """Step every environment, and return `obs, rewards, terminated, truncated, infos`."""
        if self._pending or self._steps_in_halves:
            self.step_async(actions)
            return self.step_wait()
        if self._idle_threads:
            self._idle_threads.before_step()
        batch = self.pool.step(actions)
        infos = self._infos(batch) if self._last_infos else batch.infos
        return batch.obs, batch.rewards, batch.terminated, batch.truncated, infos

    def step_async(self, actions: Any) -> None:
        """Start a step, whose results `step_wait` returns."""
        self._begin("step")
        if self._idle_threads:
            self._idle_threads.before_step()
        self.pool.send(actions)
        self._pending = "step"

    def step_wait(self, timeout: float | None = None) -> _Step:
        """Return the results of `step_async`, or raise `multiprocessing.TimeoutError`."""
        batch: Batch = self._finish("step", self._receive, timeout)
        return batch.obs, batch.rewards, batch.terminated, batch.truncated, self._infos(batch)

    def call(self, name: str | None = None, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each environment, or read an attribute, and return the results."""
        name, kwargs = split_name(name, kwargs)
        if "call" in self._in_halves:
            self.call_async(name, *args, **kwargs)
            return self.call_wait()
        self._begin("call")
        return self.pool.call(name, args, kwargs)

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Start a `call`, whose results `call_wait` returns."""
        self._begin("call")
        self._call = self.pool.send_call(name, args, kwargs)
        self._pending = "call"

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Return the results of `call_async`, or raise `multiprocessing.TimeoutError`."""
        results: tuple[Any, ...] = self._finish("call", lambda t: self._call.result(t), timeout)
        return results

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return an attribute of each environment. As in Gymnasium, a callable one is called."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of every environment. A list or tuple holds a value for each."""
        self._begin("set_attr")
        self.pool.set_attr(name, values)

    def render(self) -> tuple[Any, ...]:
        """Return a frame from each environment."""
        return self.call("render")

    def close_extras(self, timeout: float | None = None, terminate: bool = False, **_: Any) -> None:
        """Close the pool, cutting work short after `timeout` seconds, or now with `terminate`."""
        self.closed = True
        self.pool.close(0 if terminate else timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            with NotHiding(error):
                self.close()
        finally:
            self.closed = True
            self.pool.__exit__(kind, error, traceback)  # An override may have left it open.

    def __del__(self) -> None:
        """Leave the pool open: it closes itself once nothing refers to it, which may be later."""

    def _new_pool(self, env_fns: Iterable[EnvFactory], options: dict[str, Any]) -> Pool:
        return Pool(env_fns, **options)

    def _begin(self, method: str) -> None:
        """Check that `method` may start, and abandon a pending call whose wait was cut short."""
        self._check_open()
        if self._pending and not self._overdue:
            message = f"{method} was called while a {self._pending} is pending"
            raise AlreadyPendingCallError(message, self._pending)
        if self._pending:
            self.pool.discard()
        self._pending, self._overdue = None, False

    def _finish(
        self, method: str, wait: Callable[[float | None], Any], timeout: float | None
    ) -> Any:
        """Wait for the pending call of `method`, raising the errors that Gymnasium would."""
        self._check_open()
        if self._pending != method:
            raise NoAsyncCallError(f"{method}_wait was called without {method}_async", method)
        self._overdue = True  # However the wait is cut short, the next call may abandon this one.
        try:
            result = wait(timeout)
        except Exception as error:
            if type(error) is TimeoutError and not hasattr(error, "env_id"):
                message = f"{method}_wait timed out after {timeout} s"
                raise multiprocessing.TimeoutError(message) from None
            self._begin(method)
            raise
        self._pending, self._overdue = None, False
        return result

    def _start_reset(self, reset: Callable[..., Any], seed: Seed, options: Any) -> Any:
        """Call `reset`, a method of the pool, for the environments in `reset_mask`, or all."""
        self._begin("reset")
        env_ids = None
        if options is not None and "reset_mask" in options:
            options = dict(options)
            env_ids = masked_ids(options.pop("reset_mask"), self.num_envs)
            if np.ndim(seed):  # type: ignore[arg-type]
                seeds = one_each(seed, self.num_envs, "the seed list")  # type: ignore[arg-type]
                seed = [seeds[env_id] for env_id in env_ids]
            if not options and self.pool.options["prefetch"]:
                options = None  # Any options, even empty ones, would make the reset wait.
        return reset(env_ids, seed=seed, options=options)

    def _reset_result(self, batch: Batch) -> tuple[Any, dict[str, Any]]:
        return batch.obs if len(batch) == self.num_envs else self.pool.observe(), self._infos(batch)

    def _infos(self, batch: Batch) -> dict[str, Any]:
        """Return infos with a row for every environment, built by `_add_info` if overridden."""
        was_filled = self._last_infos and self._last_infos.fill(batch)
        if type(self)._add_info is not VectorEnv._add_info:
            infos: dict[str, Any] = {}
            for env_id, info in zip(batch.env_ids.tolist(), batch.info_list, strict=True):
                infos = self._add_info(infos, info, env_id)
            return infos
        if was_filled:
            return batch.infos | columns_of(batch)
        if len(batch.env_ids) == self.num_envs:
            return batch.infos
        return _spread(batch.infos, batch.env_ids, self.num_envs)

    def _receive(self, timeout: float | None) -> Batch:
        return self.pool.recv(timeout=timeout)

    def _check_open(self) -> None:
        if self.closed:
            raise ClosedEnvironmentError(f"{type(self).__name__} is closed")


class MOAsyncVectorEnv(AsyncVectorEnv):
    """An `AsyncVectorEnv` for multi-objective environments, in place of MO-Gymnasium's.

    Rewards have a column for each objective.

    Attributes:
        reward_space: The space of one environment's rewards, whose dtype the batched ones have.
    """

    __module__ = "stepwell"

    def __init__(self, env_fns: Iterable[EnvFactory], **kwargs: Any) -> None:
        super().__init__(env_fns, **{"vector_rewards": True, **kwargs})


def _spread(columns: dict[Any, Any], rows: NDArray[Any], count: int) -> dict[Any, Any]:
    """Return the info columns of a few environments, moved to `rows` of a batch of `count`."""
    wider: dict[Any, Any] = {}
    for key, column in columns.items():
        if isinstance(column, dict):
            wider[key] = _spread(column, rows, count)
        else:
            blank = np.empty if column.dtype == object and column.ndim == 1 else np.zeros
            wider[key] = blank((count, *column.shape[1:]), column.dtype)
            wider[key][rows] = column
    return wider
