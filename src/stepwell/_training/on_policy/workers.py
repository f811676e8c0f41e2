"""Takes a rollout with the actor in Stepwell's workers, where no step waits for the caller.

The steps then pass through the real vector wrappers and the callback, as if they were being taken.
"""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import callbacks, vec_env
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

import stepwell
from stepwell._training.features import map_arrays
from stepwell._training.kernels.network import Layer
from stepwell._training.known import UnknownError, changed_method, is_silent, require
from stepwell._training.on_policy import worker_actor
from stepwell._training.on_policy.policy import FusedPolicy
from stepwell._training.on_policy.rollout import Collection
from stepwell._training.on_policy.worker_actor import Stacks, View, WorkerActor
from stepwell._training.vec_envs import (
    NORMALIZING,
    by_key,
    faster_steps,
    is_in_workers,
    layers_of,
    our_vec_env,
)

_WRAPPERS = (
    *(vec_env.VecCheckNan, vec_env.VecExtractDictObs, vec_env.VecFrameStack),
    *(vec_env.VecMonitor, VecNormalize, vec_env.VecTransposeImage),
)
_ONLY_REPORTING = (
    callbacks.CheckpointCallback,
    callbacks.LogEveryNTimesteps,
    callbacks.ProgressBarCallback,
)
_STEPPING = "step", "step_async", "step_wait"

_BYTES_AT_ONCE, _MOST_PARTS = 1 << 20, 32
"""A rollout's observations are copied into SB3's buffer, so a large one is taken in parts."""
_LEAST_STEPS = 16
"""With fewer at once, sending the policy costs more than the waits of lock step do."""


def route_of(collection: Collection, layers: list[Any]) -> tuple[str, str]:
    """Return the route that a rollout should take on these layers, and the reason for it."""
    try:
        _require_possible(collection, layers)
        if collection.model.rollouts == "workers":
            return "workers", "that was asked for"
        _require_unnoticed(collection, layers)
    except UnknownError as error:
        return "lock step", str(error)
    return "workers", "nothing needs to see the steps as they happen"


def _require_possible(collection: Collection, layers: list[Any]) -> None:
    """Raise `UnknownError` unless the workers can act as the model would on these layers."""
    base, *wrappers = layers
    if not is_in_workers(base):
        raise UnknownError("the environments are not in Stepwell's workers")
    for name in _STEPPING:
        if getattr(getattr(base, name), "__func__", None) is not getattr(our_vec_env(), name):
            raise UnknownError(f"{type(base).__name__} has its own {name}")
    for layer in wrappers:
        if type(layer) not in _WRAPPERS:
            raise UnknownError(f"{type(layer).__name__} may change what the policy sees or does")
        require(layer, type(layer), *_STEPPING, *NORMALIZING * (type(layer) is VecNormalize))
    if not isinstance(collection.policy, FusedPolicy):
        raise UnknownError("a callback has changed the policy")
    if collection.use_masking or collection.model.use_sde:
        raise UnknownError("masks and gSDE need the caller at each step")
    samples = collection.steps * base.num_envs
    if any(it.count < samples for own in _learning(layers) for it in by_key(own.obs_rms).values()):
        raise UnknownError("VecNormalize is learning, and has seen less than a rollout")


def _require_unnoticed(collection: Collection, layers: list[Any]) -> None:
    """Raise `UnknownError` if the workers' rollout could be told from SB3's, or be slower."""
    if _learning(layers):
        raise UnknownError("VecNormalize is learning")
    if watching := next(_watching(collection.callback, layers[0]), None):
        raise UnknownError(f"{type(watching).__name__} might use the environments or stop the run")
    if _runs_own_code(collection):
        raise UnknownError("the model or its buffer has code of its own for each step")
    if _steps_at_once(collection) < _LEAST_STEPS:
        raise UnknownError("too few steps could be taken at once")


def _runs_own_code(collection: Collection) -> bool:
    changed = changed_method(collection.model, BaseAlgorithm, ["_update_info_buffer"])
    return bool(changed) or not collection.may_write_buffer()


def collect(collection: Collection, layers: list[Any]) -> bool:
    """Fill the buffer, and return whether training goes on."""
    # The model's last observation may not be the environments', if those were used in between.
    if not collection.take(1, faster_steps(layers)):
        return False
    base, learning = layers[0], _learning(layers)
    learners = {id(layer): deepcopy(layer.obs_rms) for layer in learning}
    while steps := min(_steps_at_once(collection), collection.steps - collection.step):
        if not isinstance(policy := collection.policy, FusedPolicy):
            if not collection.take(steps, faster_steps(layers, learners)):
                return False
            continue
        draw = policy.drawing(base.num_envs)
        noise = np.array([draw().copy() for _ in range(steps)])
        views, stacks = _views(layers[1:])
        actor = _actor_of(policy, views, collection.model.action_space)
        rollout = base.pool.collect(actor, steps, inputs=noise, state=stacks or None)
        is_seen = collection.has_callback or len(layers) > 1 or _runs_own_code(collection)
        if not is_seen:
            _store_whole(collection, base, rollout)
        elif not _play(collection, layers, rollout, learners):
            return False
    for layer in learning:
        for key, learner in by_key(learners[id(layer)]).items():
            vars(by_key(layer.obs_rms)[key]).update(vars(learner))
    return True


def _actor_of(policy: FusedPolicy, views: list[View], space: Any) -> WorkerActor:
    network = tuple(Layer(*it[:4]) for it in policy.networks[0])
    bounds = (space.low, space.high) if isinstance(space, spaces.Box) else None
    parts = policy.features, network, policy.distribution, policy.action_shape
    return WorkerActor(views, *parts, bounds)


def _play(
    collection: Collection, layers: list[Any], rollout: stepwell.Rollout, learners: dict[int, Any]
) -> bool:
    """Pass a rollout's steps through the wrappers and the callback, into the buffer."""
    base, played = layers[0], iter(range(len(rollout)))
    actions, log_probs = rollout.record.get("actions", rollout.actions), rollout.record["log_probs"]
    step = 0

    def act(obs: Any, masks: None) -> Any:
        nonlocal step
        step = next(played)
        return actions[step], collection.policy.values(obs), log_probs[step]

    replacements = faster_steps(layers, learners)
    replacements.add(base, "step_async", lambda base, actions: None)
    for name in "step", "step_wait":
        replacements.add(base, name, lambda base, *_: base.results_of(rollout[step]))
    if collection.take(len(rollout), replacements, act):
        return True

    # The wrappers must see the steps that were taken, but learn nothing after the stop.
    normalizers = [it for it in layers if type(it) is VecNormalize and it.training]
    _set_training(normalizers, False)
    replacements.put_in()
    try:
        for step in played:
            obs, _, dones, _ = collection.env.step(rollout.actions[step])
            collection.model._last_obs, collection.model._last_episode_starts = obs, dones
    finally:
        replacements.take_out()
        _set_training(normalizers, True)
    return False


def _store_whole(collection: Collection, base: Any, rollout: stepwell.Rollout) -> None:
    """Put a rollout into the buffer at once. Building every step's infos would take much longer."""
    model, buffer = collection.model, collection.buffer
    start, shape = buffer.pos, (len(rollout), base.num_envs)
    steps = slice(start, start + len(rollout))
    for key, column in by_key(buffer.observations).items():
        column[steps] = by_key(rollout.obs)[key].reshape(column[steps].shape)
    buffer.actions[steps] = rollout.record.get("actions", rollout.actions).reshape(*shape, -1)
    buffer.log_probs[steps], buffer.rewards[steps] = rollout.record["log_probs"], rollout.rewards
    buffer.episode_starts[steps] = np.vstack([model._last_episode_starts, rollout.ended[:-1]])
    rows = map_arrays(lambda it: it.reshape(-1, *it.shape[2:]), rollout.obs)
    buffer.values[steps] = collection.policy.values(rows).reshape(shape)
    for step in sorted({*rollout.eventful_steps, len(rollout) - 1}):
        obs, _, dones, infos = base.results_of(rollout[step])
        model._update_info_buffer(infos, dones)
        collection.bootstrap(buffer.rewards[start + step], dones, infos)
    model._last_obs, model._last_episode_starts = obs, dones
    model.num_timesteps += shape[0] * shape[1]
    buffer.pos = collection.step = steps.stop


def _views(wrappers: list[Any]) -> tuple[list[View], Stacks]:
    """Return what the wrappers do to observations now, and a copy of the frames they hold."""
    views: list[View] = []
    stacks: Stacks = {}
    for layer in wrappers:
        if type(layer) is VecNormalize and layer.norm_obs:
            for key, it in by_key(layer.obs_rms).items():
                change = worker_actor.Normalize(it.mean, it.var, layer.epsilon, layer.clip_obs)
                views.append(View(key, change))
        elif type(layer) is vec_env.VecTransposeImage and not layer.skip:
            keys = vars(layer).get("image_space_keys", [None])
            views += [View(key, worker_actor.Transpose()) for key in keys]
        elif type(layer) is vec_env.VecExtractDictObs:
            views.append(View(layer.key, None))
        elif type(layer) is vec_env.VecFrameStack:
            held = layer.stacked_obs
            for key, it in by_key(getattr(held, "sub_stacked_observations", held)).items():
                # The policy is shown the newest frame again, so the stack goes back by one.
                axis = it.stack_dimension
                size = it.stacked_obs.shape[axis] // it.n_stack
                stacks[len(views)] = np.roll(it.stacked_obs, size, axis)
                views.append(View(key, worker_actor.FrameStack(axis)))
    return views, stacks


def _watching(callback: Any, base: Any) -> Iterator[Any]:
    """Yield the callbacks that might look at the environments, use torch's generator or stop."""
    kind = type(callback)
    if changed_method(callback, kind, ["on_step", "_on_step"]):
        yield callback
    elif kind is callbacks.CallbackList:
        for each in callback.callbacks:
            yield from _watching(each, base)
    elif kind is callbacks.EvalCallback:
        judged = layers_of(callback.eval_env)[0]
        is_apart = judged is not base and is_in_workers(judged) and callback.deterministic
        if not is_apart or callback.callback or callback.callback_on_new_best:
            yield callback
    elif kind not in _ONLY_REPORTING and not is_silent(callback):
        yield callback


def _learning(layers: list[Any]) -> list[Any]:
    return [it for it in layers if type(it) is VecNormalize and it.training and it.norm_obs]


def _set_training(normalizers: list[Any], is_training: bool) -> None:
    for layer in normalizers:
        layer.training = is_training


def _steps_at_once(collection: Collection) -> int:
    nbytes: int = sum(it.nbytes for it in by_key(collection.buffer.observations).values())
    return -(-collection.steps // min(nbytes // _BYTES_AT_ONCE + 1, _MOST_PARTS))
