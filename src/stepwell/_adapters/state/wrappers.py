"""Knows what the vector wrappers of Gymnasium, MO-Gymnasium and SB3 keep, and what they show.

Classes are known by name, so that no library has to be imported.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from gymnasium.vector import VectorObservationWrapper

from stepwell._envs.attributes import own_attribute
from stepwell._envs.carry import files, layers, values
from stepwell._envs.carry.known import library_of
from stepwell._pool.storage import carried
from stepwell._protocol.carried import Log, Values

_START_TIMES = "episode_start_times"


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
        ("obs_rms", "ret_rms", "returns", "old_obs", "old_reward"),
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


class KnownWrapper:
    """Reads and writes the state of one vector wrapper.

    Attributes:
        name: That of its class, or of the known class that it derives from.
        is_known: If not, it is taken to have no state, and to hide the observations.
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
            layers.take_file(self._wrapper, self.name, records, logs, {})
        return {"values": self._values(), "records": records, "logs": carried.store_logs(logs)}

    def prepare(self, stored: Any) -> Callable[[], None]:
        """Check what `store` returned, and return the function that loads it."""
        loaded, own = carried.load_values(stored["values"]), self._values()
        records, logs = carried.load_values(stored["records"]), carried.load_logs(stored["logs"])
        for label in loaded.keys() | own.keys():
            theirs, ours = loaded.get(label), own.get(label)
            if not (values.fits(theirs, ours) and values.fits(ours, theirs)) or _differ(
                theirs, ours
            ):
                raise ValueError(f"{label} has another form or shape")

        def load() -> None:
            for label, (holder, name) in self._holders().items():
                if label in loaded:
                    value = values.fill(own_attribute(holder, name), loaded[label], in_place=False)
                    setattr(
                        holder, name, time.perf_counter() - value if name == _START_TIMES else value
                    )
            if self.name == "VecMonitor":
                written = layers.put_file(self._wrapper, self.name, records, logs)
                if written:
                    files.skip_rows(self._wrapper, written)

        return load

    def show(self, obs: Any) -> Any:
        """Return what the wrapper makes of the inner observations. `None` means not known."""
        if self._kind:
            return self._kind.show(self._wrapper, obs)
        if obs is None or not self.is_known:
            return None
        is_transform = isinstance(self._wrapper, VectorObservationWrapper)
        return self._wrapper.observations(obs) if is_transform else obs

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


def _differ(flat: Any, own: Any) -> bool:
    """Return whether two copies hold arrays of different shapes. Some wrappers start with none."""
    if type(flat) is type(own) is tuple:
        return _differ(flat[1], own[1])
    if type(flat) is type(own) is dict:
        return flat.keys() != own.keys() or any(_differ(flat[key], own[key]) for key in flat)
    shapes = [it.shape for it in (flat, own) if getattr(it, "ndim", 0) and it.size]
    return len(set(shapes)) > 1
