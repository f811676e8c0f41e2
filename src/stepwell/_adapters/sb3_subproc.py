"""A drop-in replacement for Stable-Baselines3's `SubprocVecEnv`."""

import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any, Self, Unpack

import numpy as np
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

from stepwell import Batch, Pool, PoolOptions
from stepwell._adapters import direct_calls
from stepwell._adapters.env_proxy import EnvList, has_attribute, is_wrapped, proxies
from stepwell._adapters.fixed_options import for_trainer, require_kind
from stepwell._adapters.idle_threads import IdleThreads
from stepwell._adapters.logs import NotHiding
from stepwell._adapters.restart_infos import LastInfos, with_default_none
from stepwell._adapters.sb3_factory import Sb3Factory
from stepwell.adapting import (
    EnvFactory,
    InProcess,
    OnePerEnv,
    Tree,
    checked_factories,
    error_of,
    is_resuming,
)


class ClosingVecEnv(VecEnv):
    """A `VecEnv` that is a context manager, and that understands every form of `indices`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        with NotHiding(error):
            self.close()

    def _rows(self, indices: VecEnvIndices) -> list[int]:
        """Return the environment ids that `indices` names, with negative ones counted back."""
        chosen: Any = self._get_indices(indices)
        count = self.num_envs
        try:
            is_one = not isinstance(chosen, Iterable) or getattr(chosen, "ndim", 1) == 0
            rows = list(map(operator.index, [chosen] if is_one else chosen))
        except TypeError:
            message = f"indices must be an integer or a sequence of them, not {indices!r}"
            raise error_of((ValueError, TypeError), message) from None
        for row in rows:
            if not -count <= row < count:
                message = f"there is no environment {row}: ids run from 0 to {count - 1}"
                raise error_of((ValueError, IndexError), message)
        return [row % count for row in rows]


class SubprocVecEnv(ClosingVecEnv):
    """Steps environments in worker processes, in place of SB3's `SubprocVecEnv`.

    It takes that class's arguments, and any option in `PoolOptions`:

        with SubprocVecEnv([lambda: gymnasium.make("CartPole-v1")] * 8, workers=4) as envs:
            PPO("MlpPolicy", envs).learn(100_000)

    Rewards are float32, as in `DummyVecEnv`. `set_attr` also sets attributes beneath wrappers. It
    is repeated on rebuilt environments, and so is an `env_method` that changes the environment.
    Between `step_async` and `step_wait`, attributes and methods see the state after the step.

    Attributes:
        pool: The `Pool` underneath.
    """

    __module__ = "stepwell.sb3"

    def __init__(
        self,
        env_fns: Iterable[EnvFactory],
        start_method: str | None = None,
        **options: Unpack[PoolOptions],
    ) -> None:
        given = {"context": start_method, "lenient": True, **options}
        fixed = for_trainer(given, "SB3", AutoresetMode.SAME_STEP)
        factories = checked_factories(env_fns)
        # A factory that is repeated stays one object, which is pickled once.
        adapted = {id(factory): Sb3Factory(factory) for factory in factories}
        self.pool = pool = Pool([adapted[id(it)] for it in factories], **fixed)
        require_kind(pool, False, "see stepwell.MultiAgentVectorEnv.agents_as_rows")
        self._last_infos = LastInfos.of(pool)
        self._idle_threads = IdleThreads.of(pool)
        # The pool reports these beside a new episode's info, but they are about the old one.
        self._keys_of_ending = ["env_failure"] + ["episode"] * bool(options.get("record_episodes"))
        tree = Tree(pool.single_action_space)
        # For such a space, a batch and a sequence of whole actions are the same thing.
        self._acts_in_arrays = tree.is_flat and tree.leaves[0].shape is not None
        # A subclass may override either half.
        self._steps_in_halves = type(self) is not SubprocVecEnv or not self._acts_in_arrays
        try:
            super().__init__(pool.num_envs, pool.single_observation_space, pool.single_action_space)
        except BaseException:
            pool.close()
            raise
        if "render_fps" in pool.metadata:
            self.metadata["render_fps"] = pool.metadata["render_fps"]

    @cached_property
    def envs(self) -> list[Any]:
        """A proxy for each environment, for code that was written for `DummyVecEnv`."""
        return proxies(self.pool)

    @property
    def closed(self) -> bool:
        return self.pool.closed

    @property
    def waiting(self) -> bool:
        """Whether a step has been started and its results have not been taken."""
        return bool(self.pool.in_flight)

    def reset(self) -> Any:
        """Reset every environment, abandoning any pending step. The infos go to `reset_infos`."""
        self.pool.discard()
        if is_resuming(self.pool):
            self._reset_seeds()
            return self.pool.observe()
        batch = self.pool.reset(seed=self._seeds, options=[own or None for own in self._options])
        self._reset_seeds()
        self._reset_options()
        if self._last_infos:
            self._last_infos.fill(batch)
        self.reset_infos = list(batch.info_list)
        return batch.obs

    def step(self, actions: np.ndarray[Any, Any]) -> VecEnvStepReturn:
        if self._steps_in_halves:
            return super().step(actions)
        if self._idle_threads:
            self._idle_threads.before_step()
        return self.results_of(self.pool.step(actions))

    def step_async(self, actions: np.ndarray[Any, Any]) -> None:
        if self._idle_threads:
            self._idle_threads.before_step()
        self.pool.send(actions if self._acts_in_arrays else OnePerEnv(actions))

    def step_wait(self) -> VecEnvStepReturn:
        try:
            batch = self.pool.recv()
        except BaseException:
            self.pool.discard()
            raise
        return self.results_of(batch)

    def close(self) -> None:
        self.pool.close()

    def get_images(self) -> Sequence[np.ndarray[Any, Any] | None]:
        if self.render_mode != "rgb_array":
            message = f'get_images needs render_mode="rgb_array", not {self.render_mode!r}'
            warnings.warn(message, stacklevel=2)
            return [None] * self.num_envs
        return list(self.pool.render())

    def has_attr(self, attr_name: str) -> bool:
        return all(self.pool.map(partial(has_attribute, attr_name)))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._ask(indices, lambda rows: self.pool.get_attr(attr_name, env_ids=rows))

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        if rows := list(dict.fromkeys(self._rows(indices))):
            self.pool.set_attr(attr_name, [value] * len(rows), env_ids=rows)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        return self._ask(indices, partial(self._call, method_name, method_args, kwargs))

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        question = partial(is_wrapped, wrapper_class)
        return self._ask(indices, lambda rows: self.pool.map(question, env_ids=rows))

    def _ask(self, indices: VecEnvIndices, ask: Callable[[list[int]], Iterable[Any]]) -> list[Any]:
        """Return a result for each index. A pool refuses repeats, so each begins another call."""
        results: list[Any] = []
        rows: dict[int, None] = {}
        for row in self._rows(indices):
            if row in rows:
                results += ask(list(rows))
                rows.clear()
            rows[row] = None
        return [*results, *ask(list(rows))] if rows else results

    def _call(self, name: str, args: Any, kwargs: Any, rows: list[int]) -> Iterable[Any]:
        """Call a method of these environments, even one that `Pool.call` refuses."""
        if name not in direct_calls.METHODS:
            return self.pool.call(name, args, kwargs, env_ids=rows)
        if direct_calls.is_plain_reset(name, args, kwargs) and not self.waiting:
            return direct_calls.reset_through_pool(self.pool, rows, *args, **kwargs)
        direct_calls.check_unrecorded(name, self.pool)
        return direct_calls.call_on_objects(self.pool, rows, name, args, kwargs)

    def results_of(self, batch: Batch) -> VecEnvStepReturn:
        """Return a step of `pool` as `step` gives it: an ended row has its old episode's info."""
        if self._last_infos:
            self._last_infos.fill(batch)
        infos, dones = list(batch.info_list), batch.ended
        for info in infos:
            info["TimeLimit.truncated"] = False
        for row in dones.nonzero()[0].tolist():
            after = infos[row]
            if "env_failure" in after and not batch.valid[row]:
                after["final_info"] = with_default_none(after["final_info"])
                after["final_info"]["episode_lost"] = True
            last = infos[row] = after.pop("final_info")
            del after["TimeLimit.truncated"]
            last["TimeLimit.truncated"] = not batch.terminated[row]
            last["terminal_observation"] = after.pop("final_obs")
            for key in self._keys_of_ending:
                if key in after:
                    last[key] = after.pop(key)
            self.reset_infos[row] = after
        return batch.obs, batch.rewards.astype(np.float32), dones, infos


# `make_vec_env` returns this class where SB3's returns a `DummyVecEnv`, and `EvalCallback` warns if
# its vec env is of another kind than the one for training.
DummyVecEnv.register(SubprocVecEnv)


class InCallerVecEnv(SubprocVecEnv):
    """Steps environments in the calling process. As in `DummyVecEnv`, `envs` has the objects."""

    def __init__(self, env_fns: Iterable[EnvFactory]) -> None:
        super().__init__(env_fns, workers=0)
        self.envs = EnvList(list(self.pool.map(lambda env: env)), InProcess(self.pool).replace)
