"""A drop-in replacement for Stable-Baselines3's `SubprocVecEnv`."""

import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

from stepwell._adapters.env_proxy import has_attribute, is_wrapped
from stepwell._adapters.fixed_options import for_trainer, require_kind
from stepwell._pool.batch import Batch
from stepwell._pool.pool import EnvFactory, Pool
from stepwell._schema.tree import Tree


class ClosingVecEnv(VecEnv):
    """A `VecEnv` that is a context manager, and that understands every form of `indices`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _rows(self, indices: VecEnvIndices) -> list[int]:
        if indices is None:
            return list(range(self.num_envs))
        rows = list(indices) if isinstance(indices, Iterable) else [indices]
        return [row + self.num_envs if -self.num_envs <= row < 0 else row for row in rows]


class SubprocVecEnv(ClosingVecEnv):
    """Takes the arguments of SB3's class, and any option of `Pool`.

    Rewards are float32, as in `DummyVecEnv`. `set_attr` reaches through wrappers, spares and
    restarts; for a method that changes a setting, use `pool.broadcast` and not `env_method`.

    Attributes:
        pool: The `Pool` underneath.
    """

    __module__ = "stepwell.sb3"

    def __init__(
        self, env_fns: Iterable[EnvFactory], start_method: str | None = None, **options: Any
    ) -> None:
        options = for_trainer({"context": start_method, **options}, "SB3", AutoresetMode.SAME_STEP)
        self.pool = pool = Pool(env_fns, **options)
        require_kind(pool, False, "see stepwell.MultiAgentVectorEnv.agents_as_rows")
        # The pool reports these beside a new episode's info, but they are about the old one.
        self._keys_of_ending = ["env_failure"] + ["episode"] * bool(options.get("record_episodes"))
        try:
            super().__init__(pool.num_envs, pool.single_observation_space, pool.single_action_space)
        except BaseException:
            pool.close()
            raise
        if "render_fps" in pool.metadata:
            self.metadata["render_fps"] = pool.metadata["render_fps"]

    @property
    def closed(self) -> bool:
        return self.pool.closed

    @property
    def waiting(self) -> bool:
        return bool(self.pool.in_flight)

    def reset(self) -> Any:
        self.pool.discard()
        batch = self.pool.reset(seed=self._seeds, options=[own or None for own in self._options])
        self._reset_seeds()
        self._reset_options()
        self.reset_infos = batch.info_list
        return batch.obs

    def step(self, actions: np.ndarray[Any, Any]) -> VecEnvStepReturn:
        if type(self) is not SubprocVecEnv:  # A subclass may override either half.
            return super().step(actions)
        return self._translate(self.pool.step(actions))

    def step_async(self, actions: np.ndarray[Any, Any]) -> None:
        self.pool.send(actions)

    def step_wait(self) -> VecEnvStepReturn:
        try:
            batch = self.pool.recv()
        except BaseException:
            self.pool.discard()
            raise
        return self._translate(batch)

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
        rows = self._rows(indices)
        return list(self.pool.get_attr(attr_name, env_ids=rows)) if rows else []

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        if rows := self._rows(indices):
            self.pool.set_attr(attr_name, [value] * len(rows), env_ids=rows)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        if not (rows := self._rows(indices)):
            return []
        if method_name == "reset":
            return self._reset_some(rows, *method_args, **kwargs)
        return list(self.pool.call(method_name, method_args, kwargs, env_ids=rows))

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        rows = self._rows(indices)
        return list(self.pool.map(partial(is_wrapped, wrapper_class), env_ids=rows)) if rows else []

    def _reset_some(
        self, rows: list[int], seed: int | None = None, options: Any = None
    ) -> list[Any]:
        batch = self.pool.reset(rows, seed=[seed] * len(rows), options=options)
        tree = Tree(self.observation_space)
        return [(tree.row(batch.obs, row), info) for row, info in enumerate(batch.info_list)]

    def _translate(self, batch: Batch) -> VecEnvStepReturn:
        infos, dones = batch.info_list, batch.ended
        for info in infos:
            info["TimeLimit.truncated"] = False
        for row in dones.nonzero()[0].tolist():
            after = infos[row]
            last = infos[row] = after.pop("final_info")
            del after["TimeLimit.truncated"]
            last["TimeLimit.truncated"] = not batch.terminated[row]
            last["terminal_observation"] = after.pop("final_obs")
            for key in self._keys_of_ending:
                if key in after:
                    last[key] = after.pop(key)
            self.reset_infos[row] = after
        return batch.obs, batch.rewards.astype(np.float32), dones, infos
