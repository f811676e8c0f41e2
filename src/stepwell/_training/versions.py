"""Keeps the fused routes from releases of SB3 and torch that may work in another way.

A new series of SB3 may add to the algorithms, so it gets SB3's own code. With any other release
that has not been tested, a few tiny runs must first agree with SB3's own.
"""

import logging
import sys
import threading
import warnings
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

TESTED = {
    "stable_baselines3": {"2.7.1", "2.8.0", "2.9.2"},
    "sb3_contrib": {"2.8.0", "2.9.2"},  # 2.7 counts updates otherwise.
    "torch": {"2.13.0", "2.14.1"},
}

_log = logging.getLogger("stepwell")
_obstacles: dict[type, str | None] = {}
_lock = threading.RLock()


def obstacle(ours: type, theirs: type) -> str | None:
    """Return why our subclass of an algorithm can't be trusted with these releases, or `None`."""
    with _lock:
        if ours not in _obstacles:
            _obstacles[ours] = None  # For the trial itself.
            try:
                _obstacles[ours] = found = _find_obstacle(ours, theirs)
            except BaseException:
                del _obstacles[ours]
                raise
            if found:
                _log.warning("%s runs SB3's own code, slowly: %s.", ours.__name__, found)
        return _obstacles[ours]


def _find_obstacle(ours: type, theirs: type) -> str | None:
    untested = []
    for name in sorted({"torch", "stable_baselines3", theirs.__module__.partition(".")[0]}):
        version = str(sys.modules[name].__version__).partition("+")[0]
        if name != "torch" and _series(version) not in map(_series, TESTED[name]):
            return f"{name} {version} is not a release that Stepwell knows"
        untested += [f"{name} {version}"] * (version not in TESTED[name])
    # Another thread that draws from the generators spoils a trial, but soon waits for the lock.
    if untested and not any(trial_agrees(ours, theirs) for _ in range(3)):
        return f"a trial with {' and '.join(untested)} differed from SB3's run"
    return None


def _series(version: str) -> str:
    return version.rpartition(".")[0]


def trial_agrees(ours: type, theirs: type) -> bool:
    """Return whether tiny runs of both end alike. The generators are left as they were."""
    cases = _cases_for(theirs)
    states = np.random.get_state(legacy=False), torch.get_rng_state()
    try:
        with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            pairs = [(_outcome(ours, *case), _outcome(theirs, *case)) for case in cases]
        return all(np.allclose(*pair, rtol=1e-3, atol=2e-5) for pair in pairs)
    except Exception:
        _log.debug("The trial of %s failed.", ours.__name__, exc_info=True)
        return False
    finally:
        np.random.set_state(states[0])
        torch.set_rng_state(states[1])


def _cases_for(algorithm: Any) -> list[tuple[Any, dict[str, Any]]]:
    """Return an action space and settings for each way in which an algorithm draws numbers."""
    name, box = algorithm.__name__, spaces.Box(-1, 1, (2,))
    with_sde = {"use_sde": True, "sde_sample_freq": 4}
    if issubclass(algorithm, OffPolicyAlgorithm):
        settings: dict[str, Any] = {"learning_starts": 8, "batch_size": 12, "buffer_size": 20}
        if name == "DQN":
            return [(spaces.Discrete(3), settings | {"train_freq": 1, "target_update_interval": 8})]
        return [(box, settings), *[(box, settings | with_sde)] * (name == "SAC")]
    settings = {"n_steps": 6, "ent_coef": 0.01}
    settings |= {} if name == "A2C" else {"n_epochs": 2, "batch_size": 12}
    cases = [(spaces.MultiDiscrete([2, 3]), settings), (spaces.MultiBinary(2), settings)]
    return cases + [(box, settings), (box, settings | with_sde)] * (name != "MaskablePPO")


def _outcome(algorithm: type, space: Any, settings: dict[str, Any]) -> Any:
    """Return the weights after a tiny run, with its optimisers' state, log and next draws."""
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
    space.seed(0)
    envs = VecNormalize(_TrialVecEnv([lambda: _TrialEnv(space)] * 2))
    model = algorithm("MlpPolicy", envs, device="cpu", policy_kwargs={"net_arch": [4]}, **settings)
    model.set_logger(Logger(None, []))
    model.learn(24, log_interval=None)
    of_optimizers = [it.get("state", {}) for it in model.get_parameters().values()]
    states = [it for each in of_optimizers for own in each.values() for it in own.values()]
    logged = [value for _, value in sorted(model.logger.name_to_value.items())]
    weights = model.policy.parameters_to_vector()
    draws = torch.rand(1, device="cpu").item(), np.random.random()
    return np.hstack([weights, sorted(it.sum().item() for it in states), logged, draws])


class _TrialVecEnv(DummyVecEnv):
    """As a subclass, it stays in this process under `stepwell run --parallel`."""


class _TrialEnv(gymnasium.Env[Any, Any]):
    """Its episodes are cut short after four steps."""

    observation_space = spaces.Box(-9, 9, (2,))

    def __init__(self, action_space: Any) -> None:
        self.action_space, self._steps = action_space, 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return np.zeros(2, np.float32), {}

    def step(self, action: Any) -> Any:
        self._steps += 1
        obs = np.sin(np.full(2, self._steps) + action, dtype=np.float32)
        return obs, float(obs[0]), False, self._steps % 4 == 0, {}

    def action_masks(self) -> Any:
        sizes = getattr(self.action_space, "nvec", [2, 2])
        return np.arange(sum(sizes)) != self._steps % 4
