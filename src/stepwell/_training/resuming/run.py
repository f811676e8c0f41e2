"""Saves a call of `learn` between its updates, and makes a later call go on from there.

SB3's own `learn` runs the loop. For its duration, the model has our functions in place of the
methods in `REPLACED`. They call those methods, so a subclass's own serve as usual.
"""

import inspect
import logging
import numbers
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file, recursive_getattr
from stable_baselines3.common.vec_env import VecEnv

from stepwell._training.off_policy.replay import end_episodes
from stepwell._training.resuming import surroundings
from stepwell._training.resuming.attributes import Changes, callbacks_in
from stepwell._training.resuming.folder import Folder
from stepwell._training.resuming.replay_file import write_buffer

REPLACED = "_setup_learn", "collect_rollouts", "dump_logs"
_OF_A_RUN = (
    *("num_timesteps", "_n_updates", "_episode_num", "_current_progress_remaining", "_n_calls"),
    *("ep_info_buffer", "ep_success_buffer", "exploration_rate"),
    *("_last_obs", "_last_episode_starts", "_last_original_obs"),
)
_OF_A_CALL = {"start_time", "_total_timesteps", "_num_timesteps_at_start", "_custom_logger"}
_PLAIN = bool, int, float, str, tuple
_TERMINATED = 128 + signal.SIGTERM

_log = logging.getLogger("stepwell")


def learn(
    model: Any, inherited: Callable[..., Any], call: inspect.BoundArguments, path: Any, every: Any
) -> None:
    """Call SB3's `learn`, going on from the checkpoint in a folder if that has one."""
    if not isinstance(path, str | os.PathLike) or path == "":
        raise TypeError(f"checkpoint must be the path of a folder, not {path!r}")
    if isinstance(every, bool) or not isinstance(every, numbers.Real) or not every >= 0:  # type: ignore[operator]
        raise ValueError(f"checkpoint_every must be a number of seconds, not {every!r}")
    if model.env is None:
        raise ValueError("the model has no environment to learn from: call set_env first")
    call.apply_defaults()
    with Folder(path) as folder, _noting_sigterm() as signals:
        Run(model, call, folder, float(every), signals).learn(inherited)


@contextmanager
def _noting_sigterm() -> Iterator[list[Any]]:
    """Yield a list that grows at SIGTERM. If it has, then call any earlier handler and exit."""
    frames: list[Any] = []
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) in (signal.SIG_IGN, None):
        yield frames
        return
    own = os.getpid()

    def note(number: int, frame: Any) -> None:
        frames.append(frame)
        if os.getpid() != own:  # A fork has inherited this handler.
            signal.signal(number, before)
            signal.raise_signal(number)

    before = signal.signal(signal.SIGTERM, note)
    try:
        yield frames
    except (EOFError, ConnectionError):  # A simulator's own process may die of the signal.
        if not frames:
            raise
        _log.warning("SIGTERM has ended the environments, so the last checkpoint stays as it is.")
    finally:
        signal.signal(signal.SIGTERM, before)
    if frames:
        if callable(before):
            before(signal.SIGTERM, frames[0])
        raise SystemExit(_TERMINATED)


@contextmanager
def _wrapping(model: Any, hooks: dict[str, Any]) -> Iterator[None]:
    """Have each function serve as the method of its name, which it gets as its first argument."""
    held = vars(model)
    own = {name: held[name] for name in hooks if name in held}
    held.update({name: partial(hook, getattr(model, name)) for name, hook in hooks.items()})
    try:
        yield
    finally:
        for name in hooks:
            del held[name]
        held.update(own)


class _Terminated(BaseException):
    """Leaves SB3's loop between two updates, so that the run can be saved."""


class Run:
    """One call of `learn` with a checkpoint."""

    def __init__(
        self,
        model: Any,
        call: inspect.BoundArguments,
        folder: Folder,
        every: float,
        signals: list[Any],
    ) -> None:
        self._model, self._call, self._folder = model, call, folder
        self._every, self._signals, self._due = every, signals, -np.inf
        self._identity, self._rollouts, self._is_stopped = _identity_of(model), 0, False
        self._first = 0 if call.arguments["reset_num_timesteps"] else model.num_timesteps
        """The model's steps when the run began."""
        in_model_file = {
            name.partition(".")[0] for it in model._get_torch_save_params() for name in it
        }
        ignored = {*_OF_A_CALL, *in_model_file, *model._excluded_save_params()}
        self._changes = Changes(model, model.policy, ignored, _OF_A_RUN)
        self._changes.begin()
        self._callbacks = {
            key: Changes(it, model.policy, {"locals", "globals"}, ("n_calls", "num_timesteps"))
            for key, it in callbacks_in(call.arguments["callback"]).items()
        }
        self._stored: Any = None
        """The state that was read, until the first rollout."""
        self._why_anew: str | None = None

    @property
    def _total(self) -> Any:
        return self._first + self._call.arguments["total_timesteps"]

    def learn(self, inherited: Callable[..., Any]) -> None:
        model, arguments = self._model, self._call.arguments
        if found := self._folder.read(self._identity):
            self._load(found)
            if ending := self._ending():
                vars(model).setdefault("_logger", Logger(None, []))
                self._load_the_rest()
                _log.warning("The run in %s is only loaded, since %s.", self._folder.path, ending)
                return
        hooks: dict[str, Any] = {"_setup_learn": self._set_up, "collect_rollouts": self._collect}
        if isinstance(model, OnPolicyAlgorithm) and (interval := arguments["log_interval"]):
            arguments["log_interval"] = 1  # SB3 counts rollouts from the start of its call.
            hooks["dump_logs"] = partial(self._dump_logs, interval)
        with surroundings.surviving_sigterm(self._vec_envs()):
            with _wrapping(model, hooks), suppress(_Terminated):
                inherited(*self._call.args, **self._call.kwargs)
            self._save()

    def _ending(self) -> str | None:
        """Return why the run that was loaded takes no more steps, if it does not."""
        steps = self._model.num_timesteps
        if steps >= self._total:
            return "it has taken all its steps"
        if self._stored["is_stopped"] and self._stored["total"] == self._total:
            return (
                f"a callback stopped it at step {steps}. To go on, ask for more than {self._total}"
            )
        return None

    def _set_up(self, inherited: Any, total: Any, callback: Any, *rest: Any) -> Any:
        model = self._model
        if (stored := self._stored) is None:
            return inherited(total, callback, *rest)
        if self._why_anew:
            _log.warning("The run goes on with new episodes: %s.", self._why_anew.rstrip("."))
        else:
            _log.info("The run goes on after %d steps.", model.num_timesteps)
        if logger := surroundings.earlier_logger(model, stored["log"]):
            model.set_logger(logger)
        try:
            results = inherited(self._total - model.num_timesteps, callback, False, *rest[1:])
        finally:
            model._custom_logger &= not logger
        return results

    def _begin_new_episodes(self) -> None:
        model = self._model
        model._last_obs = None
        # The script's own seed would bring the run's first episodes again.
        entropy = [model.num_timesteps, *self._stored["generators"]["random"][1]]
        model.env.seed(int(np.random.SeedSequence(entropy).generate_state(1)[0] >> 1))
        if (buffer := getattr(model, "replay_buffer", None)) is not None:
            end_episodes(buffer, range(model.n_envs))

    def _collect(self, inherited: Any, *args: Any, **kwargs: Any) -> Any:
        if self._due == -np.inf:
            self._begin()
        elif self._signals or time.monotonic() >= self._due:
            if self._signals:
                raise _Terminated
            self._save()
        result = inherited(*args, **kwargs)
        self._is_stopped = not getattr(result, "continue_training", result)
        self._rollouts += not self._is_stopped
        return result

    def _begin(self) -> None:
        """Save or load the rest of the state, now that the callbacks have started."""
        model, stored = self._model, self._stored
        surroundings.discard_later_events(model.logger, model.num_timesteps)
        for changes in self._callbacks.values():
            changes.begin()  # What a callback sets at each start, such as a clock, is not kept.
        if stored is None:
            self._save()  # What can't be saved shows now, and not after the first interval.
            return
        self._load_the_rest()
        self._stored, self._due = None, time.monotonic() + self._every

    def _dump_logs(self, interval: int, inherited: Any, iteration: int = 0) -> None:
        if not iteration or self._rollouts % interval == 0:
            inherited(iteration and self._rollouts)

    def _save(self) -> None:
        model = self._model
        state = {
            "first": self._first,
            "total": self._total,
            "rollouts": self._rollouts,
            "is_stopped": self._is_stopped,
            "model": self._changes.store(),
            "noise": model.action_noise,
            "callbacks": {key: it.store() for key, it in self._callbacks.items()},
            "evaluations": {
                key: surroundings.store_evaluation(it) for key, it in self._evaluations().items()
            },
            "envs": surroundings.store_envs(model.env, not self._is_stopped),
            "generators": surroundings.store_generators(model),
            "log": surroundings.store_log(model.logger),
        }

        def fill(folder: Path) -> None:
            with (folder / "model.zip").open("wb") as file:
                model.save(file)
            (folder / "state.pkl").write_bytes(cloudpickle.dumps(state, 5))
            if (buffer := getattr(model, "replay_buffer", None)) is not None and buffer.size():
                write_buffer(buffer, folder / "replay_buffer.pkl")

        self._folder.write(self._identity, model.num_timesteps, fill)
        surroundings.protect_logs(model.logger, self._vec_envs())
        self._due = time.monotonic() + self._every

    def _load(self, folder: Path) -> None:
        model = self._model
        stored = pickle.loads((folder / "state.pkl").read_bytes())
        # After Ctrl-C, the same model is somewhere within the run.
        if not stored["first"] <= self._first < max(stored["total"], stored["first"] + 1):
            raise ValueError(
                f"the run in {self._folder.path} is from step {stored['first']} to "
                f"{stored['total']}, and this call begins at {self._first}. "
                "Give each call of learn a folder of its own."
            )
        self._why_anew = surroundings.load_envs(model.env, stored["envs"])
        self._stored, self._first, self._rollouts = stored, stored["first"], stored["rollouts"]
        _, parameters, variables = load_from_zip_file(
            folder / "model.zip", False, device=model.device
        )
        model.set_parameters(parameters)
        for name, value in (variables or {}).items():
            if value is not None and name != "ent_coef_tensor":  # That is a setting of the script.
                recursive_getattr(model, name).data.copy_(value.data)
        self._changes.load(stored["model"])
        if (folder / "replay_buffer.pkl").exists():
            model.load_replay_buffer(folder / "replay_buffer.pkl", truncate_last_traj=False)
        elif (buffer := getattr(model, "replay_buffer", None)) is not None:
            buffer.reset()
        if self._why_anew:
            self._begin_new_episodes()

    def _load_the_rest(self) -> None:
        """Load what the start of `learn` would change."""
        model, stored = self._model, self._stored
        if stored["noise"] is not None and model.action_noise is not None:
            self._changes.load({"action_noise": stored["noise"]})
            if self._why_anew:
                model.action_noise.reset()
        surroundings.load_log(model.logger, stored["log"])
        surroundings.load_generators(model, stored["generators"])
        for key in self._callbacks.keys() & stored["callbacks"].keys():
            self._callbacks[key].load(stored["callbacks"][key])
        for key, envs in self._evaluations().items():
            if key in stored["evaluations"]:
                surroundings.load_evaluation(envs, stored["evaluations"][key])

    def _vec_envs(self) -> list[Any]:
        return [self._model.env, *self._evaluations().values()]

    def _evaluations(self) -> dict[Any, Any]:
        """Return the vec envs on which callbacks evaluate, but for the model's own."""
        each = {key: vars(it.holder).get("eval_env") for key, it in self._callbacks.items()}
        own = self._model.env.unwrapped
        return {
            key: it
            for key, it in each.items()
            if isinstance(it, VecEnv) and it.unwrapped is not own
        }


def _identity_of(model: Any) -> dict[str, str]:
    """Return what a checkpoint must have in common with a model, each as text for a message."""
    policy, buffer = model.policy, getattr(model, "replay_buffer", None)
    layers = [
        type(module).__name__ + "".join(str(list(it.shape)) for it in module.parameters(False))
        for module in policy.modules()
        if not any(module.children())
    ]
    return {
        "algorithm": model._classes[1].__name__,
        "number of environments": str(model.n_envs),
        "observation space": _described(model.observation_space),
        "action space": _described(model.action_space),
        "network": " ".join(layers),
        "set of optimisers": ", ".join(sorted(_optimizers_of(model))),
        "optimiser's options": _settings(policy.optimizer_kwargs),
        "buffer's options": _settings(vars(model).get("replay_buffer_kwargs", {})),
        "shapes of parameters": str([list(it.shape) for it in policy.parameters()]),
        "replay buffer": "none"
        if buffer is None
        else f"{type(buffer).__name__} of {buffer.buffer_size}",
    }


def _settings(options: dict[str, Any]) -> str:
    """Return as text the options that loading would replace by the stored ones."""
    return str({key: it for key, it in sorted(options.items()) if type(it) in _PLAIN})


def _optimizers_of(model: Any) -> list[str]:
    names = [name for name in model._get_torch_save_params()[0] if name.endswith("optimizer")]
    return [f"{name}: {type(recursive_getattr(model, name)).__name__}" for name in names]


def _described(space: Any) -> str:
    """Return a space's kind, shape and size. Its `repr` depends on NumPy's version."""
    if hasattr(space, "items"):
        return "{" + ", ".join(f"{key}: {_described(it)}" for key, it in space.items()) + "}"
    size = np.ravel(getattr(space, "nvec", getattr(space, "n", []))).tolist()
    return f"{type(space).__name__}({list(space.shape)}, {space.dtype}{f', {size}' * bool(size)})"
