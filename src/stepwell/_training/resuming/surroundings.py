"""Stores and loads what a run has around its model: environments, generators and logs."""

import atexit
import os
import random
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common import logger as loggers
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

import stepwell
from stepwell._training.resuming.attributes import is_data
from stepwell._training.vec_envs import layers_of, our_vec_env
from stepwell.adapting import keep_whole

_PENDING = "name_to_value", "name_to_count", "name_to_excluded"


def store_envs(envs: Any, is_between_rollouts: bool) -> dict[str, Any]:
    """Return the state of a vec env, with its episodes or else with the reason for their lack."""
    base = layers_of(envs)[0]
    if not (isinstance(base, our_vec_env()) and base.pool.options["journal"]):
        why = 'only Stepwell\'s vec env with journal=True or on_failure="replay" can keep them'
    elif not is_between_rollouts:
        why = "a callback had stopped the run"
    else:
        try:
            return {"state": stepwell.state_dict(envs), "obstacle": None}
        except (TypeError, ValueError) as error:  # A setting is no data, or there is too much.
            why = str(error)
    return {"state": stepwell.state_dict(envs, episodes=False), "obstacle": why}


def load_envs(envs: Any, stored: dict[str, Any]) -> str | None:
    """Load what `store_envs` returned, and return why the episodes must begin anew, if so."""
    try:
        obs = stepwell.load_state_dict(envs, stored["state"])
    except stepwell.ReplayError as error:
        return str(error)
    if stored["obstacle"] is None:
        if obs is not None:
            envs.reset()  # The first only gives those observations. A later one must be real.
        for layer in layers_of(envs):
            layer._reset_seeds()
    return stored["obstacle"]  # type: ignore[no-any-return]


@contextmanager
def surviving_sigterm(each: list[Any]) -> Iterator[None]:
    """Keep SIGTERM from ending the processes of SB3's `SubprocVecEnv`, since saving needs them."""
    bases = [layers_of(it)[0] for it in each]
    bases = [it for it in bases if type(it) is SubprocVecEnv]
    for base in bases:
        for process in base.processes:
            atexit.register(process.kill)  # Python would send SIGTERM, and wait for ever.
        _call_in_processes(base, partial(_overlook_sigterm, True))
    yield  # After an error, the pipes may hold the rest of a step.
    for base in bases:
        if not base.closed:
            _call_in_processes(base, partial(_overlook_sigterm, False))
        for process in base.processes:
            atexit.unregister(process.kill)


def _call_in_processes(envs: Any, function: Any) -> None:
    envs.set_attr("stepwell_function", function)
    envs.env_method("stepwell_function")
    envs.env_method("__delattr__", "stepwell_function")


def _overlook_sigterm(is_on: bool) -> None:
    handler = signal.getsignal(signal.SIGTERM)
    if is_on and handler is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, partial(_end_if_a_fork, os.getpid()))
    elif not is_on and getattr(handler, "func", None) is _end_if_a_fork:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _end_if_a_fork(own: int, number: int, frame: Any) -> None:
    if os.getpid() != own:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def protect_logs(logger: Any, each: list[Any]) -> None:
    """Have the files of a logger and of vec envs mended whenever another job empties them."""
    for it in _files_of(logger):
        keep_whole(it.file)
    for envs in each:
        stepwell.state_dict(envs, episodes=False)  # That does the same for their monitors.


def store_evaluation(envs: Any) -> dict[str, Any]:
    """Return the state of a callback's vec env, whose episodes begin anew at each evaluation."""
    base = layers_of(envs)[0]
    is_known = isinstance(base, DummyVecEnv | SubprocVecEnv) and base.has_attr("np_random")
    generators = base.get_attr("np_random") if is_known else []
    state = stepwell.state_dict(envs, episodes=False)
    return {"state": state, "generators": generators, "seeds": base._seeds}


def load_evaluation(envs: Any, stored: dict[str, Any]) -> None:
    base = layers_of(envs)[0]
    if base.num_envs != len(stored["seeds"]):
        return
    stepwell.load_state_dict(envs, stored["state"])
    base._seeds = stored["seeds"]
    for row, generator in enumerate(stored["generators"]):
        if isinstance(base, our_vec_env()):  # A setting would be made again at each restart.
            base.pool.map(methodcaller("__setattr__", "np_random", generator), env_ids=[row])
        else:
            base.set_attr("np_random", generator, row)


def store_generators(model: Any) -> dict[str, Any]:
    on_gpu = torch.cuda.get_rng_state(model.device).numpy() if model.device.type == "cuda" else None
    return {
        "random": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state().numpy(),
        "cuda": on_gpu,
        "actions": model.action_space.np_random.bit_generator.state,
    }


def load_generators(model: Any, stored: dict[str, Any]) -> None:
    random.setstate(stored["random"])
    np.random.set_state(stored["numpy"])
    torch.set_rng_state(torch.tensor(stored["torch"], device="cpu"))
    if stored["cuda"] is not None and model.device.type == "cuda":
        torch.cuda.set_rng_state(torch.tensor(stored["cuda"], device="cpu"), model.device)
    model.action_space.np_random.bit_generator.state = stored["actions"]


def store_log(logger: Any) -> dict[str, Any]:
    """Return a logger's folder, its values that have not been dumped, and its files' text."""
    names = [name for name, value in logger.name_to_value.items() if is_data(value)]
    pending = [{key: own[key] for key in names if key in own} for own in _pending_of(logger)]
    protect_logs(logger, [])
    files = {
        type(it).__name__: (Path(it.file.name).read_bytes(), getattr(it, "keys", None))
        for it in _files_of(logger)
    }
    return {
        "folder": logger.dir and str(Path(logger.dir).absolute()),
        "pending": pending,
        "files": files,
    }


def earlier_logger(model: Any, stored: dict[str, Any]) -> Any:
    """Return a logger for the run's own folder of TensorBoard, where SB3 might choose another."""
    folder, root = stored["folder"], model.tensorboard_log
    if model._custom_logger or root is None or not folder:
        return None
    if Path(folder).parent != Path(root).absolute():
        return None
    return loggers.configure(folder, ["stdout"] * (model.verbose >= 1) + ["tensorboard"])


def load_log(logger: Any, stored: dict[str, Any]) -> None:
    """Load what `store_log` returned. Making the logger has emptied its files."""
    for own, pending in zip(_pending_of(logger), stored["pending"], strict=True):
        own.clear()
        own.update(pending)
    for it in _files_of(logger):
        if kept := stored["files"].get(type(it).__name__):
            keep_whole(it.file)
            it.file.seek(0)
            it.file.truncate()
            it.file.buffer.write(kept[0])
            it.file.flush()
            if kept[1] is not None:
                it.keys = kept[1]


def discard_later_events(logger: Any, steps: int) -> None:
    """Tell TensorBoard to drop what a killed job had written after so many steps.

    It takes the first such notice in a folder for the start of the run, so every job gives one.
    """
    for it in logger.output_formats:
        if isinstance(it, loggers.TensorBoardOutputFormat):
            from tensorboard.compat.proto.event_pb2 import Event, SessionLog

            notice = Event(session_log=SessionLog(status=SessionLog.START))
            it.writer._get_file_writer().add_event(notice, steps + 1)  # type: ignore[no-untyped-call]
            it.writer.flush()


def _files_of(logger: Any) -> list[Any]:
    """Return those of a logger's writers that empty a file of their own when they are made."""
    return [
        it
        for it in logger.output_formats
        if type(it) in (loggers.CSVOutputFormat, loggers.JSONOutputFormat)
        or (type(it) is loggers.HumanOutputFormat and it.own_file)
    ]


def _pending_of(logger: Any) -> list[dict[str, Any]]:
    return [getattr(logger, name) for name in _PENDING]
