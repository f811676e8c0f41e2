"""Drop-in replacements for the asynchronous vector environments of Gymnasium and MO-Gymnasium."""

import multiprocessing
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np
from gymnasium import Space
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.vector import AutoresetMode, VectorEnv
from numpy.typing import NDArray

from stepwell._adapters.fixed_options import require_kind
from stepwell._pool.batch import Batch
from stepwell._pool.pending_call import PendingCall
from stepwell._pool.pool import EnvFactory, Pool
from stepwell._pool.requests import Seed
from stepwell._schema.info_columns import spread

_Step = tuple[Any, NDArray[Any], NDArray[np.bool_], NDArray[np.bool_], dict[str, Any]]


class AsyncVectorEnv(VectorEnv[Any, Any, Any]):
    """Takes the arguments of `gymnasium.vector.AsyncVectorEnv`, and any option of `Pool`.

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
            if max_concurrency < 1:
                raise ValueError(f"max_concurrency must be at least 1, not {max_concurrency}")
            if options.get("workers", "auto") == "auto":
                options["workers"] = max_concurrency
            elif options["workers"] > max_concurrency:
                raise ValueError(f"workers={options['workers']} exceeds {max_concurrency=}")
        self.env_fns = list(env_fns) if isinstance(env_fns, Iterable) else env_fns
        self.pool = pool = Pool(
            self.env_fns,
            copy=copy,
            context=context,
            observation_mode=observation_mode,
            autoreset_mode=autoreset_mode,
            **options,
        )
        require_kind(pool, self._multi_agent, self._other_kind)
        self.closed = False
        self.shared_memory, self.copy, self.context = shared_memory, copy, context
        self.daemon, self.observation_mode = daemon, observation_mode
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
        self._call: PendingCall

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        return self.get_attr("np_random")

    def reset(
        self, *, seed: Seed = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        return self._reset_result(self._start_reset(self.pool.reset, seed, options))

    def reset_async(self, seed: Seed = None, options: dict[str, Any] | None = None) -> None:
        self._start_reset(self.pool.send_reset, seed, options)
        self._pending = "reset"

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        return self._reset_result(self._finish("reset", self._receive, timeout))

    def step(self, actions: Any) -> _Step:
        if self._pending:
            self._begin("step")
        batch = self.pool.step(actions)
        return batch.obs, batch.rewards, batch.terminated, batch.truncated, batch.infos

    def step_async(self, actions: Any) -> None:
        self._begin("step")
        self.pool.send(actions)
        self._pending = "step"

    def step_wait(self, timeout: float | None = None) -> _Step:
        batch: Batch = self._finish("step", self._receive, timeout)
        return batch.obs, batch.rewards, batch.terminated, batch.truncated, batch.infos

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        self._begin("call")
        return self.pool.call(name, args, kwargs)

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        self._begin("call")
        self._call = self.pool.send_call(name, args, kwargs)
        self._pending = "call"

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        results: tuple[Any, ...] = self._finish("call", lambda t: self._call.result(t), timeout)
        return results

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """As in Gymnasium, an attribute that is callable is called."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or tuple holds a value for each environment."""
        self._begin("set_attr")
        self.pool.set_attr(name, values)

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def close_extras(self, timeout: float | None = None, terminate: bool = False, **_: Any) -> None:
        self.closed = True
        self.pool.close(0 if terminate else timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.closed = True
        self.pool.__exit__(*exception)

    def __del__(self) -> None:
        """The pool closes itself once nothing refers to it, which may be later."""

    def _begin(self, method: str) -> None:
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
        self._begin("reset")
        env_ids = None
        if options is not None and "reset_mask" in options:
            options = dict(options)
            env_ids = self._masked_ids(options.pop("reset_mask"))
            if np.ndim(seed):  # type: ignore[arg-type]
                seeds: list[int | None] = list(seed)  # type: ignore[arg-type]
                if len(seeds) != self.num_envs:
                    raise ValueError(f"{len(seeds)} seeds for {self.num_envs} environments")
                seed = [seeds[env_id] for env_id in env_ids]
        return reset(env_ids, seed=seed, options=options)

    def _reset_result(self, batch: Batch) -> tuple[Any, dict[str, Any]]:
        if len(batch) == self.num_envs:
            return batch.obs, batch.infos
        return self.pool.observe(), spread(batch.infos, batch.env_ids, self.num_envs)

    def _receive(self, timeout: float | None) -> Batch:
        return self.pool.recv(timeout=timeout)

    def _check_open(self) -> None:
        if self.closed:
            raise ClosedEnvironmentError(f"{type(self).__name__} is closed")

    def _masked_ids(self, mask: Any) -> NDArray[np.intp]:
        if not (isinstance(mask, np.ndarray) and mask.dtype == np.bool_):
            raise TypeError(f"reset_mask must be a NumPy array of bools, not {mask!r}")
        if mask.shape != (self.num_envs,):
            raise ValueError(f"reset_mask has shape {mask.shape}, not {(self.num_envs,)}")
        if not mask.any():
            raise ValueError("reset_mask selects no environment")
        return np.flatnonzero(mask)


class MOAsyncVectorEnv(AsyncVectorEnv):
    """For multi-objective environments: rewards have a column for each objective.

    Attributes:
        reward_space: That of one environment, whose dtype the rewards have.
    """

    __module__ = "stepwell"

    def __init__(self, env_fns: Iterable[EnvFactory], **kwargs: Any) -> None:
        super().__init__(env_fns, **{"vector_rewards": True, **kwargs})
