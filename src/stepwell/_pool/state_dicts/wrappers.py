"""Reads and writes the state of vector wrappers: Gymnasium's, MO-Gymnasium's, SB3's and more.

Classes are known by name, so that no library has to be imported.
"""

import copy
import inspect
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.vector import VectorObservationWrapper

from stepwell._pool.storage import carried
from stepwell._pool.storage.plain_data import typed
from stepwell._protocol.carried import Log, Values
from stepwell._util.attributes import own_attribute
from stepwell._worker.envs.carry import files, layers, values
from stepwell._worker.envs.carry.known import library_of

_START_TIMES = "episode_start_times"
_SETTINGS = "training", "norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon"
_MAY_BE_ABSENT = *_SETTINGS, "old_obs", "_prev_dones", "has_autoreset"
"""What an earlier version did not have or store, or what comes only with the first reset."""
_OF_THE_BASE_CLASSES = frozenset(
    {"env", "venv", "num_envs", "metadata", "_metadata", "render_mode", "spec", "closed", "reset"}
    | {"class_attributes", "reset_infos", "_seeds", "_options", "autoreset_mode", "_autoreset_mode"}
    | {"obs_spaces", "t_start", "results_writer", "stacked_obs", "_saved_kwargs", "_cached_spec"}
)


class _Kind(NamedTuple):
    """What one class of wrapper keeps, and how it turns the inner observations into its own."""

    attributes: tuple[str, ...] = ()
    show: Callable[[Any, Any], Any] = lambda wrapper, obs: obs
    only_records: bool = False
    """If so, a state loads whether or not it was saved with this wrapper."""
    follows_episodes: bool = False
    """If so, what it returns is wrong for the rest of an episode once it has missed a step."""


def _normalised(wrapper: Any, obs: Any) -> Any:
    learns, wrapper.update_running_mean = wrapper.update_running_mean, False
    try:
        return wrapper.observations(obs)
    finally:
        wrapper.update_running_mean = learns


def _normalised_by_sb3(wrapper: Any, obs: Any) -> Any:
    if obs is not None:
        wrapper.old_obs = obs  # The saved ones are older, if a signal had cut into a step.
    return wrapper.normalize_obs(wrapper.old_obs) if "old_obs" in vars(wrapper) else None


def _converted(wrapper: Any, obs: Any) -> Any:
    from gymnasium.wrappers.array_conversion import array_conversion

    return array_conversion(obs, xp=wrapper._target_xp, device=wrapper._target_device)


def _stacked(wrapper: Any, obs: Any) -> Any:
    held = wrapper.stacked_obs
    if by_key := getattr(held, "sub_stacked_observations", None):
        return {key: own.stacked_obs.copy() for key, own in by_key.items()}
    return held.stacked_obs.copy()


def _unless_hidden(show: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda wrapper, obs: None if obs is None else show(wrapper, obs)


_KINDS = {
    "NormalizeObservation": _Kind(("obs_rms", "_update_running_mean"), _unless_hidden(_normalised)),
    "NormalizeReward": _Kind(
        ("return_rms", "accumulated_reward", "_prev_dones", "_update_running_mean")
    ),
    "RecordEpisodeStatistics": _Kind(
        (
            *("episode_count", "episode_returns", "disc_episode_returns", "episode_lengths"),
            *("prev_dones", "time_queue", "return_queue", "length_queue", _START_TIMES),
        ),
        follows_episodes=True,
    ),
    "RecordVideo": _Kind(("episode_id", "step_id", "has_autoreset"), only_records=True),
    "ArrayConversion": _Kind(show=_unless_hidden(_converted)),
    "VecNormalize": _Kind(
        ("obs_rms", "ret_rms", "returns", "old_obs", "old_reward", *_SETTINGS),
        _normalised_by_sb3,
    ),
    "VecMonitor": _Kind(
        ("episode_count", "episode_returns", "episode_lengths"), follows_episodes=True
    ),
    "VecFrameStack": _Kind(show=_stacked, follows_episodes=True),
    "VecVideoRecorder": _Kind(("step_id",), only_records=True),
    "VecTransposeImage": _Kind(show=_unless_hidden(lambda it, obs: it.transpose_observations(obs))),
    "VecExtractDictObs": _Kind(show=_unless_hidden(lambda it, obs: obs[it.key])),
    "Sb3VecEnvWrapper": _Kind(
        ("_totals",), _unless_hidden(lambda it, obs: it._format(obs)), follows_episodes=True
    ),
}


class WrapperState:
    """Reads and writes the state of one vector wrapper.

    Attributes:
        name: That of its class, or of the known class that it derives from.
        is_known: If not, it hides the observations, and all its state is in `own_values`.
    """

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        bases = [it.__name__ for it in type(wrapper).__mro__ if _is_from_a_library(it)]
        self.name = next((it for it in bases if it in _KINDS), type(wrapper).__name__)
        self.is_known = _is_from_a_library(type(wrapper)) or self.name in bases
        self._kind = _KINDS[self.name] if self.is_known and self.name in _KINDS else None

    @property
    def has_state(self) -> bool:
        return bool(self._kind and self._holders())

    @property
    def follows_episodes(self) -> bool:
        return self._kind.follows_episodes if self._kind else not self.is_known

    @staticmethod
    def only_records(name: str) -> bool:
        return name in _KINDS and _KINDS[name].only_records

    def store(self) -> dict[str, Any]:
        """Return the wrapper's state as plain data."""
        records: Values = {}
        logs: dict[str, Log] = {}
        if self.name == "VecMonitor":
            files.protect(self._wrapper)
            layers.take_file(self._wrapper, self.name, records, logs, {})
        return {"values": self._values(), "records": records, "logs": carried.store_logs(logs)}

    def prepare(self, stored: Any) -> Callable[[], None]:
        """Check what `store` returned, and return the function that loads it."""
        loaded, own = carried.load_values(stored["values"]), self._values()
        records, logs = carried.load_values(stored["records"]), carried.load_logs(stored["logs"])
        for label, (holder, name) in self._holders().items():
            theirs, ours = loaded.get(label), own.get(label)
            if not self._fits(name, theirs, ours):
                raise ValueError(f"{label} has another form or shape")
            values.fill(copy.deepcopy(own_attribute(holder, name)), theirs, in_place=False)
        if self.name == "VecMonitor":
            typed(records[f"{self.name}.t_start"], float)
            typed(records[f"{self.name}.path"], str, None)

        def load() -> None:
            for label, (holder, name) in self._holders().items():
                if loaded.get(label) is not None:
                    value = values.fill(own_attribute(holder, name), loaded[label], in_place=False)
                    setattr(
                        holder, name, time.perf_counter() - value if name == _START_TIMES else value
                    )
            if self.name == "VecMonitor":
                written = layers.put_file(self._wrapper, self.name, records, logs)
                if written:
                    files.skip_rows(self._wrapper, written)

        return load

    def own_values(self) -> tuple[Values, list[str]]:
        """Return the attributes that the user's class adds, and the names of any left out."""
        found, lacking = {}, []
        for name, value in self._own_attributes().items():
            try:
                found[name] = values.flatten(value)
            except values.CannotCarryError:
                lacking.append(name)
        return found, lacking

    def prepare_own(self, stored: Any) -> Callable[[], None]:
        """Check what `own_values` returned, and return the function that loads it."""
        values.check(stored)
        present, (copies, _) = self._own_attributes(), self.own_values()
        for name, flat in stored.items():
            if name.startswith("__") or name in _OF_THE_BASE_CLASSES:
                raise ValueError(f"no wrapper keeps {name!r}")
            values.fill(copy.deepcopy(present[name]) if name in copies else None, flat, False)

        def load() -> None:
            for name, flat in stored.items():
                setattr(self._wrapper, name, values.fill(present.get(name), flat, in_place=True))

        return load

    def show(self, obs: Any) -> Any:
        """Return what the wrapper makes of the inner observations. `None` means not known."""
        if self._kind:
            return self._kind.show(self._wrapper, obs)
        if obs is None or not self.is_known:
            return None
        is_transform = isinstance(self._wrapper, VectorObservationWrapper)
        return self._wrapper.observations(obs) if is_transform else obs

    def _own_attributes(self) -> dict[str, Any]:
        known = self._kind.attributes if self._kind else ()
        held = {} if _is_from_a_library(type(self._wrapper)) else values.attributes(self._wrapper)
        return {
            name: value
            for name, value in held.items()
            if not (name in known or name in _OF_THE_BASE_CLASSES)
            and not (inspect.isroutine(value) or isinstance(value, Space | type | partial))
        }

    def _fits(self, name: str, theirs: Any, ours: Any) -> bool:
        """Return whether the wrapper can go on with a stored value in place of its own."""
        if theirs is None or ours is None:
            return theirs is ours or name in _MAY_BE_ABSENT
        if name in ("old_obs", "old_reward"):  # They are only for users to read.
            return True
        if type(ours) is type(theirs) is np.ndarray and theirs.ndim > ours.ndim and not ours.any():
            # Some totals get their shape from the first reset.
            objectives = getattr(self._wrapper, "reward_dim", None)
            shapes = (self._wrapper.num_envs,), (self._wrapper.num_envs, objectives)
            return theirs.dtype.kind in "biuf" and theirs.shape in shapes
        return carried.has_form_of(theirs, ours)

    def _holders(self) -> dict[str, tuple[Any, str]]:
        """Return, by label, each object that holds some of the state, and its attribute."""
        assert self._kind is not None
        if self.name == "VecFrameStack":
            held = self._wrapper.stacked_obs
            by_key = getattr(held, "sub_stacked_observations", None) or {"": held}
            return {f"{self.name}.frames.{key}": (it, "stacked_obs") for key, it in by_key.items()}
        return {f"{self.name}.{name}": (self._wrapper, name) for name in self._kind.attributes}

    def _values(self) -> Values:
        found = {}
        for label, (holder, name) in self._holders().items():
            if (value := own_attribute(holder, name)) is None:
                continue  # Some come only with the first reset, or in some versions.
            try:
                # That clock starts anywhere in each process, so the ages are stored.
                found[label] = values.flatten(
                    time.perf_counter() - value if name == _START_TIMES else value
                )
            except values.CannotCarryError as problem:
                raise TypeError(f"{label} can't be saved, as it {problem}") from None
        return found


def _is_from_a_library(kind: type) -> bool:
    return bool(library_of(kind)) or kind.__module__.partition(".")[0] == "stepwell"
