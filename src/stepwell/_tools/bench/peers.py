"""Builds other libraries' vector envs, each set up as well as its own options allow.

Optional packages are imported by the builders, so each loads only in its own contender's process.
"""

import importlib
import importlib.util
import inspect
import multiprocessing
import sys
from functools import partial
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.error import CustomSpaceError
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import create_shared_memory

from stepwell._backends.process.allowance import usable_cores
from stepwell._tools.contenders import Contender
from stepwell._tools.errors import CannotRunError
from stepwell._tools.stepper import NextStepStepper, Stepper
from stepwell._tools.workload import Workload

# These peers start a process per environment, and under any other start method each of SB3's
# spends seconds importing torch. Forking is safe here, from a process that has done nothing else.
START_METHOD = "fork" if sys.platform == "linux" else None


def peers(workload: Workload) -> list[Contender]:
    """Return every peer worth trying. One that is missing or unsuitable says so when built."""
    if workload.multi_agent:
        return [
            Contender("SuperSuit, one process", [partial(_supersuit, processes=0)]),
            Contender(
                "SuperSuit, a process a core", [partial(_supersuit, processes=usable_cores())]
            ),
        ]
    family = "MO-Gymnasium" if workload.vector_rewards else "Gymnasium"
    found = [Contender(f"{family} sync", [_sync]), Contender(f"{family} async", [_async])]
    if "max_concurrency" in inspect.signature(gymnasium.vector.AsyncVectorEnv).parameters:
        limited = partial(_async, max_concurrency=usable_cores())
        found.append(Contender(f"{family} async, max_concurrency", [limited]))
    found.append(Contender("SB3 SubprocVecEnv", [_sb3]))
    if workload.env_id is not None:
        found.append(Contender("EnvPool", [_envpool], different_code=True))
        spec = gymnasium.spec(workload.env_id)
        if spec.vector_entry_point is not None:
            native = partial(_native, spec=spec)
            found.append(Contender("Native vector env", [native], different_code=True))
    return found


def _sync(workload: Workload) -> Stepper:
    if workload.vector_rewards:
        envs = _import("mo_gymnasium.wrappers.vector").MOSyncVectorEnv(workload.env_fns)
    else:
        envs = gymnasium.vector.SyncVectorEnv(
            workload.env_fns, autoreset_mode=AutoresetMode.SAME_STEP
        )
    return _started(envs, workload, same_step=not workload.vector_rewards)


def _async(workload: Workload, **options: Any) -> Stepper:
    if workload.vector_rewards:
        vector_env = _import("mo_gymnasium.wrappers.vector").MOAsyncVectorEnv
    else:
        vector_env = gymnasium.vector.AsyncVectorEnv
    envs = vector_env(
        workload.env_fns,
        shared_memory=_fits_shared_memory(workload.observation_space),
        context=START_METHOD,
        autoreset_mode=AutoresetMode.SAME_STEP,
        **options,
    )
    return _started(envs, workload, same_step=True)


def _fits_shared_memory(space: gymnasium.Space[Any]) -> bool:
    try:
        create_shared_memory(space)
    except (CustomSpaceError, TypeError):
        return False
    return True


def _sb3(workload: Workload) -> Stepper:
    vec_env = _import("stable_baselines3.common.vec_env")
    # Import the environment's modules once, for the forked workers to inherit.
    workload.make_env().close()
    envs = vec_env.SubprocVecEnv(workload.env_fns, start_method=START_METHOD)
    envs.reset()
    batches = workload.action_batches
    if not isinstance(batches[0], np.ndarray):
        batches = workload.action_lists()  # SB3 does not split dicts and tuples of arrays.
    return Stepper(envs.step, envs.close, batches, workload.num_envs)


def _supersuit(workload: Workload, processes: int) -> Stepper:
    supersuit = _import("supersuit")
    try:
        one = supersuit.pettingzoo_env_to_vec_env_v1(workload.make_env())
    except AssertionError:
        raise CannotRunError("needs a PettingZoo environment whose agents are alike") from None
    multiprocessing.set_start_method(START_METHOD, force=True)
    envs = supersuit.concat_vec_envs_v1(one, workload.num_envs, num_cpus=processes)
    envs.reset()
    batches = [np.stack(list(batch.values()), axis=1) for batch in workload.action_batches]
    rows = [batch.reshape(-1, *batch.shape[2:]) for batch in batches]
    return Stepper(envs.step, envs.close, rows, workload.num_envs)


def _envpool(workload: Workload) -> Stepper:
    envpool = _import("envpool")
    task = str(workload.env_id).removeprefix("ALE/")
    if task not in envpool.list_all_envs():
        raise CannotRunError("lacks this environment")
    if workload.env_kwargs:
        raise CannotRunError("does not take Gymnasium's keyword arguments")
    envs = envpool.make_gymnasium(task, num_envs=workload.num_envs, num_threads=usable_cores())
    return _started(envs, workload, same_step=False)


def _native(workload: Workload, spec: EnvSpec) -> Stepper:
    kwargs = dict(workload.env_kwargs)
    creator: Any = spec.vector_entry_point
    if isinstance(creator, str):
        creator = load_env_creator(creator)
    if "autoreset_mode" in inspect.signature(creator).parameters:
        kwargs["autoreset_mode"] = AutoresetMode.SAME_STEP
    envs = gymnasium.make_vec(spec, workload.num_envs, "vector_entry_point", **kwargs)
    mode = kwargs.get("autoreset_mode", envs.metadata.get("autoreset_mode"))
    return _started(envs, workload, same_step=mode == AutoresetMode.SAME_STEP)


def _started(envs: Any, workload: Workload, *, same_step: bool) -> Stepper:
    envs.reset()
    stepper = Stepper if same_step else NextStepStepper
    return stepper(envs.step, envs.close, workload.action_batches, workload.num_envs)


def _import(module: str) -> ModuleType:
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        raise CannotRunError("not installed")
    return importlib.import_module(module)
