"""Recognises a batched simulator by what it offers, and gives it same-step autoreset."""

import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from numpy.typing import NDArray

import stepwell
from stepwell._adapters.batched.spaces import to_gymnasium
from stepwell._adapters.batched.values import map_leaves, plain, take, to_numpy
from stepwell._util.attributes import core_of

FINAL_OBS_KEYS = ("final_obs", "final_observation")

_REQUIRED = ("num_envs", "single_observation_space", "single_action_space", "reset", "step")

_ISAAC_LAB_CLASSES = {"ManagerBasedRLEnv", "DirectRLEnv"}


class Step(NamedTuple):
    """The results of one step of a simulator. All but the extras are NumPy copies."""

    obs: Any
    rewards: NDArray[Any]
    terminated: NDArray[np.bool_]
    dones: NDArray[np.bool_]
    ended: NDArray[np.intp]
    final_obs: Any
    """A row for each of `ended`. If the simulator has lost them, those from before the step."""
    extras: Mapping[str, Any]
    reset_extras: Mapping[str, Any]


class Simulator:
    """A batched simulator behind one interface, with NumPy values and same-step autoreset."""

    def __init__(self, env: Any, obs_group: str | None) -> None:
        self.env = env
        self.core = core_of(env)
        if missing := [name for name in _REQUIRED if self.find(name) is None]:
            raise ValueError(
                f"{env!r} is no batched simulator: it lacks {', '.join(missing)}. "
                "For ordinary environments, use stepwell.sb3.SubprocVecEnv"
            )
        self.num_envs = int(self.find("num_envs"))
        self.is_vector_env = isinstance(env, VectorEnv)
        self.action_space = to_gymnasium(self.find("single_action_space"))
        whole = to_gymnasium(self.find("single_observation_space"))
        self._group = self._choose_group(whole, obs_group)
        self.observation_space = self._pick(whole)
        self.device = self.find("device")
        # By name, since importing Isaac Lab needs its application to be running.
        bases = {base.__name__ for base in type(self.core).__mro__}
        self.is_isaac_lab = bool(bases & _ISAAC_LAB_CLASSES) or hasattr(
            getattr(self.core, "cfg", None), "compute_final_obs"
        )
        self._former_auto_reset: bool | None = None
        self._previous_obs: Any = None
        self._checks_resets = False
        self._reset_rows = self._choose_reset()

    def find(self, name: str) -> Any:
        """Return an attribute of the simulator or else of its unwrapped form, or `None`."""
        found = getattr(self.env, name, None)
        return getattr(self.core, name, None) if found is None else found

    def reset(self, **arguments: Any) -> tuple[Any, Mapping[str, Any]]:
        obs, extras = self.env.reset(**arguments)
        self._previous_obs = to_numpy(self._pick(obs))
        return to_numpy(self._previous_obs), extras

    def step(self, actions: NDArray[Any]) -> Step:
        obs, rewards, terminated, truncated, extras = self.env.step(self._on_device(actions))
        obs, rewards = to_numpy(self._pick(obs)), to_numpy(rewards)
        terminated = to_numpy(terminated).astype(bool, copy=False)
        dones = terminated | to_numpy(truncated).astype(bool, copy=False)
        ended, final_obs, reset_extras = np.flatnonzero(dones), None, extras
        if len(ended) and self._reset_rows:
            final_obs, extras = take(obs, ended), plain(extras)
            fresh, reset_extras = self._reset_rows(dones.copy())
            if self._checks_resets and not _same_rows(obs, to_numpy(self._pick(fresh)), ~dones):
                raise ValueError(f"{self.env!r} ignores reset_mask, and has reset every row")
            map_leaves(lambda a, b: a.__setitem__(ended, b), obs, take(self._pick(fresh), ended))
        elif len(ended):
            final_obs = self._final_obs(extras, ended)
        if not self._reset_rows:
            self._previous_obs = to_numpy(obs)  # The trainer may change the one that it gets.
        return Step(obs, rewards, terminated, dones, ended, final_obs, extras, reset_extras)

    def close(self) -> None:
        """Restore the setting that was changed, and close the simulator."""
        if self._former_auto_reset is not None:
            self.core.cfg.auto_reset = self._former_auto_reset
        if close := self.find("close"):
            close()

    def usual_action_bounds(self) -> tuple[float, float]:
        """Return what stands for infinite bounds: in Isaac Lab, what its own wrapper uses."""
        if not self.is_isaac_lab:
            return -1.0, 1.0
        try:
            own = importlib.import_module("isaaclab_rl.sb3").Sb3VecEnvWrapper
            low, high = inspect.signature(own).parameters["action_bounds"].default
        except (ModuleNotFoundError, KeyError):  # Releases without that argument.
            return -100.0, 100.0
        return low, high

    def _choose_group(self, space: gymnasium.Space[Any], group: str | None) -> str | None:
        """Return the key of the observation group to use, or `None` for the whole observation."""
        groups = list(space.keys()) if isinstance(space, gymnasium.spaces.Dict) else []
        if group is None or group in groups:
            return group
        if group == "policy" and (self.is_vector_env or not groups):
            return None
        raise ValueError(
            f"there is no observation group {group!r}; pass obs_group as one of {groups}, "
            "or as None for the whole observation"
        )

    def _pick(self, value: Any) -> Any:
        """Return the chosen group of an observation or of its space."""
        return value if self._group is None else value[self._group]

    def _on_device(self, array: NDArray[Any]) -> Any:
        return array if self.device is None else torch.as_tensor(array, device=self.device)

    def _final_obs(self, extras: Mapping[str, Any], ended: NDArray[np.intp]) -> Any:
        """Return the latest observations that are known of the `ended` rows' episodes."""
        final = next((extras[key] for key in FINAL_OBS_KEYS if key in extras), None)
        if isinstance(final, np.ndarray) and final.dtype == object:
            each = [to_numpy(self._pick(final[row])) for row in ended]
            return map_leaves(lambda *leaves: np.stack(leaves), *each)
        if final is None and self._previous_obs is None:
            raise gymnasium.error.ResetNeeded("call reset before the first step")
        return take(self._previous_obs if final is None else self._pick(final), ended)

    def _choose_reset(self) -> Callable[[NDArray[np.bool_]], Any] | None:
        """Return a function that resets finished rows, or `None` if the simulator's step does."""
        metadata = self.find("metadata") or {}
        # The attribute comes first, as Gymnasium's vector envs share one `metadata` per class.
        mode = self.find("autoreset_mode") or metadata.get("autoreset_mode")
        if mode is None:
            mode = AutoresetMode.NEXT_STEP if self.is_vector_env else AutoresetMode.SAME_STEP
        settings: Any = getattr(self.core, "cfg", None)
        if self.is_isaac_lab:
            return None
        if hasattr(settings, "auto_reset") and _takes(self.env.reset, "env_ids"):  # mjlab.
            self._former_auto_reset, settings.auto_reset = settings.auto_reset, False
            return lambda mask: self.env.reset(env_ids=self._on_device(np.flatnonzero(mask)))
        if AutoresetMode(mode) is AutoresetMode.SAME_STEP:
            return None
        if obstacle := self._obstacle_to_masked_resets():
            raise ValueError(
                f"SB3 needs same-step autoreset, and {self.env!r} has {AutoresetMode(mode).value}. "
                f"It can't be converted by means of reset_mask, because {obstacle}"
            )
        return self._masked_reset

    def _masked_reset(self, mask: NDArray[np.bool_]) -> Any:
        return self.env.reset(options={"reset_mask": mask})

    def _obstacle_to_masked_resets(self) -> str | None:
        """Return why `reset_mask` can't be used, or `None`. Finding out may reset and step."""
        if isinstance(self.core, AsyncVectorEnv) and not self.core.shared_memory:
            return "with shared_memory=False a reset leaves the automatic one pending"
        if isinstance(self.env, SyncVectorEnv | AsyncVectorEnv | stepwell.AsyncVectorEnv):
            return None
        # Nothing declares support, and an environment without it ignores the option. So try.
        self.env.reset()
        actions = np.stack([self.action_space.sample() for _ in range(self.num_envs)])
        before = to_numpy(self._pick(self.env.step(self._on_device(actions))[0]))
        try:
            after = to_numpy(self._pick(self._masked_reset(np.arange(self.num_envs) == 0)[0]))
        except Exception as error:
            return f"a masked reset raises {error!r}"
        # One step may have changed nothing, so each later reset is checked.
        self._checks_resets = True
        if _same_rows(before, after, np.arange(self.num_envs) > 0):
            return None
        return "a masked reset changes the other environments' rows"


def _same_rows(one: Any, other: Any, mask: NDArray[np.bool_]) -> bool:
    """Return whether two batches are the same, bit for bit, in the rows that `mask` selects."""
    same: list[bool] = []

    def compare(a: NDArray[Any], b: NDArray[Any]) -> None:
        same.append(a.shape == b.shape and a[mask].tobytes() == b[mask].tobytes())

    map_leaves(compare, one, other)
    return all(same)


def _takes(function: Callable[..., Any], parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters
