"""Reads the vector wrappers around a `SubprocVecEnv`, and passes recorded steps through them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from stable_baselines3.common import vec_env
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from stepwell._adapters.on_policy.views import FrameStack, Normalize, Stacks, Transpose, View
from stepwell._adapters.sb3_subproc import SubprocVecEnv
from stepwell._pool.batch import Batch

_KNOWN = (
    vec_env.VecCheckNan,
    vec_env.VecExtractDictObs,
    vec_env.VecFrameStack,
    vec_env.VecMonitor,
    vec_env.VecNormalize,
    vec_env.VecTransposeImage,
)
_STEPPING = "step", "step_async", "step_wait"


class WrapperStack:
    """Holds a vector env's layers.

    Attributes:
        base: The innermost.
        wrappers: The others, from the inside out.
    """

    def __init__(self, env: VecEnv) -> None:
        self._outermost = env
        self.wrappers: list[Any] = []
        while isinstance(env, VecEnvWrapper):
            self.wrappers.insert(0, env)
            env = env.venv
        self.base: Any = env
        self._learning = [
            it for it in self.wrappers if type(it) is VecNormalize and it.training and it.norm_obs
        ]
        self._frozen: list[Any] = []

    def obstacle(self) -> str | None:
        """Return why these layers need every step to be taken through them, or `None`."""
        kind = type(self.base)
        if not isinstance(self.base, SubprocVecEnv):
            return f"the environment is a {kind.__name__}, and not from stepwell.sb3.make_vec_env"
        for name in _STEPPING:
            if getattr(kind, name) is not getattr(SubprocVecEnv, name):
                return f"{kind.__name__} has its own {name}"
        for layer in self.base, *self.wrappers:
            if not vars(layer).keys().isdisjoint(_STEPPING):
                return f"the way in which {type(layer).__name__} steps has been replaced"
            if layer is not self.base and type(layer) not in _KNOWN:
                return f"{type(layer).__name__} may change what the policy sees or does"
        return None

    def lacks_statistics(self, samples: int) -> bool:
        """Return whether a normaliser that is learning has seen fewer observations than this."""
        each = (it for layer in self._learning for it in _by_key(layer.obs_rms).values())
        return any(statistics.count < samples for statistics in each)

    def views(self) -> tuple[list[View], Stacks]:
        """Return what the wrappers do to observations now, and a copy of the frames they hold."""
        views: list[View] = []
        stacks: Stacks = {}
        for layer in self.wrappers:
            if type(layer) is VecNormalize and layer.norm_obs:
                for key, it in _by_key(layer.obs_rms).items():
                    deviation = np.sqrt(it.var + layer.epsilon)
                    views.append(View(key, Normalize(it.mean, deviation, layer.clip_obs)))
            elif type(layer) is vec_env.VecTransposeImage and not layer.skip:
                keys = vars(layer).get("image_space_keys", [None])
                views += [View(key, Transpose()) for key in keys]
            elif type(layer) is vec_env.VecExtractDictObs:
                views.append(View(layer.key, None))
            elif type(layer) is vec_env.VecFrameStack:
                held = layer.stacked_obs
                for key, it in _by_key(getattr(held, "sub_stacked_observations", held)).items():
                    # The policy is shown the newest frame again, so the stack goes back by one.
                    axis = it.stack_dimension
                    size = it.stacked_obs.shape[axis] // it.n_stack
                    stacks[len(views)] = np.roll(it.stacked_obs, size, axis)
                    views.append(View(key, FrameStack(axis)))
        return views, stacks

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Have `play` normalise observations as the policy did, and learn from them at the end."""
        self._frozen = [_map(_Frozen, layer.obs_rms) for layer in self._learning]
        try:
            yield
        finally:
            for layer, frozen in zip(self._learning, self._frozen, strict=True):
                for key, it in _by_key(frozen).items():
                    if it.batches:
                        _by_key(layer.obs_rms)[key].update(np.concatenate(it.batches))

    def play(self, actions: Any, batch: Batch) -> VecEnvStepReturn:
        """Step the layers as usual, for a step that the environments have taken already."""
        self.base._taken = batch
        self._swap_statistics()
        try:
            return self._outermost.step(actions)
        finally:
            self._swap_statistics()
            self.base._taken = None

    def _swap_statistics(self) -> None:
        """Callbacks save the normalisers, so those hold a stand-in only during a step."""
        for index, layer in enumerate(self._learning):
            layer.obs_rms, self._frozen[index] = self._frozen[index], layer.obs_rms


class _Frozen(RunningMeanStd):
    """Stands in for running statistics, and only keeps what it is to learn from."""

    def __init__(self, statistics: RunningMeanStd) -> None:
        self.mean, self.var = statistics.mean, statistics.var
        self.batches: list[Any] = []

    def update(self, arr: Any) -> None:
        self.batches.append(arr.copy())


def _by_key(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {None: value}


def _map(function: Any, value: Any) -> Any:
    return {key: function(value[key]) for key in value} if type(value) is dict else function(value)
