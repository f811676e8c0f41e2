"""A drop-in replacement for Isaac Lab's `Sb3VecEnvWrapper`, for any batched simulator."""

import inspect
from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from stepwell._adapters.batched.simulator import FINAL_OBS_KEYS, Simulator, Step
from stepwell._adapters.batched.spaces import ObservationFormat, bounded
from stepwell._adapters.batched.values import has_rows, plain, take, unstack
from stepwell._adapters.restart_infos import with_default_none
from stepwell._adapters.sb3_subproc import ClosingVecEnv
from stepwell._util.episode_totals import EpisodeTotals
from stepwell._util.nested import long_axes

_NOT_FOR_INFOS = ("log", "final_info", "episode", *FINAL_OBS_KEYS)


class Sb3VecEnvWrapper(ClosingVecEnv):
    """Presents a simulator that is already batched to SB3. It must be the outermost wrapper.

        model = PPO("MlpPolicy", Sb3VecEnvWrapper(simulator))

    If the simulator does not report an episode's last observation, as in Isaac Lab without
    `cfg.compute_final_obs`, `terminal_observation` is the one from before the last step.

    Args:
        env: Anything with `num_envs`, `single_observation_space`, `single_action_space`, `reset`
            and `step`. If it has a `device`, its actions are tensors there. Isaac Lab's are
            float32, and other simulators' have the dtype of their space.
        fast_variant: Leaves the infos of running episodes empty. Otherwise each info has its row
            of the extras, and `extras["log"]` is added to `info["episode"]`. By default, only a
            Gymnasium `VectorEnv` keeps its infos.
        action_bounds: What SB3 is told in place of infinite bounds. By default they are those of
            the installed Isaac Lab's own wrapper, and ±1 for other simulators.
        obs_group: The group that SB3 observes, or `None` for the whole observation.

    Attributes:
        sim_device: The simulator's `device`, or `None`.
    """

    __module__ = "stepwell.sb3"

    def __init__(
        self,
        env: Any,
        fast_variant: bool | None = None,
        action_bounds: tuple[float, float] | None = None,
        *,
        obs_group: str | None = "policy",
    ) -> None:
        self.env = env
        self._simulator = simulator = Simulator(env, obs_group)
        self.fast_variant = not simulator.is_vector_env if fast_variant is None else fast_variant
        self._running_info: dict[str, Any] = {"TimeLimit.truncated": False}
        if fast_variant is not None:  # Isaac Lab's full infos always have these keys.
            self._running_info |= {"episode": None, "terminal_observation": None}
        self.sim_device = simulator.device
        self._format = ObservationFormat(simulator.observation_space, not simulator.is_vector_env)
        self._totals = EpisodeTotals.of_scalars(simulator.num_envs)
        self._actions: np.ndarray[Any, Any] | None = None
        if action_bounds is None:
            action_bounds = simulator.usual_action_bounds()
        action_space = bounded(simulator.action_space, action_bounds)
        super().__init__(simulator.num_envs, self._format.space, action_space)

    def __repr__(self) -> str:
        return f"<{self.class_name()}{self.env}>"

    @classmethod
    def class_name(cls) -> str:
        return cls.__name__

    @property
    def unwrapped(self) -> Any:
        """The simulator without its wrappers, as in Isaac Lab."""
        return self._simulator.core

    def get_episode_rewards(self) -> list[float]:
        """Return the total reward so far of each running episode."""
        rewards: list[float] = self._totals.returns.tolist()
        return rewards

    def get_episode_lengths(self) -> list[int]:
        """Return the number of steps so far of each running episode."""
        lengths: list[int] = self._totals.lengths.tolist()
        return lengths

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        """Seed the next `reset`, and the simulator at once if it has a `seed` method.

        Isaac Lab's reset is left unseeded: a seed there would restart torch's generator, from
        which the policy has drawn its weights by then.
        """
        super().seed(seed)
        first = self._seeds[0]
        if self._simulator.is_vector_env:
            return self._seeds
        if seed_now := self._simulator.find("seed"):
            used = seed_now(first)
            if self._simulator.is_isaac_lab:
                first = first if used is None else used
                self._reset_seeds()
        return [first] * self.num_envs

    def reset(self) -> Any:
        if any(options != self._options[0] for options in self._options):
            raise ValueError("a batched simulator takes one set of options for all environments")
        given = {"seed": self._seeds[0], "options": self._options[0] or None}
        obs, extras = self._simulator.reset(**{k: v for k, v in given.items() if v is not None})
        self._reset_seeds()
        self._reset_options()
        self._totals.begin(slice(None))
        self.reset_infos = self._split(extras)
        return self._format(obs)

    def step_async(self, actions: Any) -> None:
        dtype = np.float32 if self._simulator.is_isaac_lab else self.action_space.dtype
        array = np.array(actions if type(actions) is np.ndarray else plain(actions), dtype)
        expected = self.num_envs, *(self.action_space.shape or ())
        if array.shape != expected and (
            array.shape[:1] != expected[:1] or long_axes(array.shape) != long_axes(expected)
        ):
            raise ValueError(f"the actions have shape {array.shape}, not {expected}")
        self._actions = array

    def step_wait(self) -> VecEnvStepReturn:
        actions, self._actions = self._actions, None
        if actions is None:
            raise RuntimeError("step_wait was called without step_async")
        step = self._simulator.step(actions)
        obs = self._format(step.obs)
        self._totals.add(slice(None), step.rewards, [])
        if self.fast_variant:
            infos: list[dict[str, Any]] = [{} for _ in repeat(None, self.num_envs)]
        else:
            infos = [info | self._running_info for info in self._split(step.extras)]
        if len(step.ended):
            self._describe_endings(infos, step)
        return obs, step.rewards.astype(np.float32, copy=False), step.dones, infos

    def close(self) -> None:
        """Close the simulator, after restoring any setting that this wrapper changed."""
        self._simulator.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Return an attribute of the simulator, as a value for each index.

        A tensor or array with a row for each environment is split. Other values are repeated.
        """
        rows = self._rows(indices)
        if attr_name == "render_mode":
            return [self._simulator.find(attr_name)] * len(rows)
        if self._is_of_sub_envs(attr_name):
            values = self.unwrapped.get_attr(attr_name)
            return [values[row] for row in rows]
        value = getattr(self._owner(attr_name), attr_name)
        return list(take(value, rows)) if has_rows(value, self.num_envs) else [value] * len(rows)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Set an attribute of the simulator, for these environments.

        In a tensor or array with a row for each environment, their rows are set. Any other
        attribute of the simulator itself can be set only for all.
        """
        rows, owner = self._rows(indices), self._owner(attr_name)
        if self._is_of_sub_envs(attr_name):
            whole = len(set(rows)) == self.num_envs
            values = [value] * self.num_envs if whole else self.unwrapped.get_attr(attr_name)
            changed = [value if row in rows else own for row, own in enumerate(values)]
            self.unwrapped.set_attr(attr_name, changed)
        elif has_rows(current := getattr(owner, attr_name, None), self.num_envs):
            current[rows] = getattr(current, "new_tensor", np.asarray)(plain(value))  # type: ignore[index]
        elif len(set(rows)) == self.num_envs:
            setattr(owner, attr_name, value)
        else:
            raise ValueError(f"{attr_name!r} is common to all environments, so give no indices")

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        """Call a method of the simulator once, and split its result as `get_attr` would.

        `indices` is passed on to the method, if it is given or the method requires it.
        """
        if self._is_of_sub_envs(method_name):
            if indices is not None:
                raise ValueError("a vector env calls a method of all its environments or none")
            return list(self.unwrapped.call(method_name, *method_args, **kwargs))
        method = getattr(self._owner(method_name), method_name)
        if method_name != "render" and (indices is not None or _needs_indices(method, method_args)):
            kwargs["indices"] = indices
        result = method(*method_args, **kwargs)
        rows = self._rows(indices)
        return list(take(result, rows)) if has_rows(result, self.num_envs) else [result] * len(rows)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [False] * len(self._rows(indices))

    def get_images(self) -> Sequence[Any]:
        frames = plain(self.env.render())
        return [frames] if getattr(frames, "ndim", None) == 3 else list(frames)

    def _is_of_sub_envs(self, name: str) -> bool:
        """Return whether to look for a name in the separate environments of a vector env."""
        return hasattr(self.unwrapped, "call") and not hasattr(self._owner(name), name)

    def _owner(self, name: str) -> Any:
        """Return the outermost object if it has this attribute, and else the unwrapped one."""
        return self.env if hasattr(self.env, name) else self._simulator.core

    def _describe_endings(self, infos: list[dict[str, Any]], step: Step) -> None:
        """Give ended rows' infos their episode's totals, last observation and time-out flag."""
        log, last_infos, reset_infos = {}, None, None
        if not self.fast_variant:
            logs = [it.get("log") for it in (step.reset_extras, step.extras) if "_log" not in it]
            log = plain(next(filter(None, logs), {}))
            reset_infos = self._split(step.reset_extras)
            if isinstance(step.extras.get("final_info"), Mapping):
                last_infos = self._split(step.extras["final_info"])
        present = step.extras.get("agent_present")  # An agent's absence is no episode.
        columns = step.ended, self._totals.returns[step.ended], self._totals.lengths[step.ended]
        rows = zip(
            *[it.tolist() for it in (*columns, ~step.terminated[step.ended])],
            unstack(self._format(step.final_obs)),
            strict=True,
        )
        for row, total, length, timed_out, observation in rows:
            if reset_infos:
                self.reset_infos[row] = reset_infos[row]
            info = last_infos[row] if last_infos else infos[row]
            if failure := infos[row].get("env_failure"):
                info = with_default_none(info | {"env_failure": failure})
            infos[row] = info
            if present is None or present[row]:
                info["episode"] = {**log, "r": total, "l": length}
            info["TimeLimit.truncated"] = timed_out
            info["terminal_observation"] = observation
        self._totals.begin(step.ended)

    def _split(self, extras: Mapping[str, Any], hidden: Sequence[str] = _NOT_FOR_INFOS) -> Any:
        """Split extras into a dict for each environment. Gymnasium's masks say which have a key."""
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        masks = {f"_{key}" for key in extras}
        for key, value in extras.items():
            # A log with a mask is the environments' own, and not one for the whole batch.
            if key in masks or (key in hidden and (key != "log" or "_log" not in extras)):
                continue
            if isinstance(value, Mapping):
                values = self._split(value, ())
            else:
                value = plain(value)
                values = value if has_rows(value, self.num_envs) else [value] * self.num_envs
            mask = extras.get(f"_{key}")
            for row in range(self.num_envs) if mask is None else np.flatnonzero(plain(mask)):
                infos[row][key] = values[row]
        return infos


def _needs_indices(method: Any, args: Sequence[Any]) -> bool:
    """Return whether a method has a required parameter `indices` that `args` leave open."""
    try:
        signature = inspect.signature(method)
        given = signature.bind_partial(*args).arguments
    except (TypeError, ValueError):
        return False
    parameter = signature.parameters.get("indices")
    return parameter is not None and parameter.default is parameter.empty and "indices" not in given
