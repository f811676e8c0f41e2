"""Takes a rollout with an SB3 policy, and adds the values and log-probabilities of its steps."""

from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common.utils import obs_as_tensor

from stepwell._adapters.on_policy import views
from stepwell._adapters.on_policy.export import export
from stepwell._adapters.on_policy.wrapper_stack import WrapperStack
from stepwell._adapters.spinning_threads import spare_cores, threads_on_spare_cores
from stepwell._buffers.tree import Tree
from stepwell._pool.rollouts.rollout import Rollout
from stepwell._rollouts.actors import PolicyOutput
from stepwell._rollouts.nested import map_leaves

_ROWS_AT_ONCE = 16_384


@dataclass(frozen=True)
class Experience:
    """Holds a rollout with the policy's side of it, as `[steps, envs, ...]`."""

    rollout: Rollout
    obs: Any
    """As the policy saw them."""
    actions: NDArray[Any]
    """As the policy drew them, before any clipping."""
    values: NDArray[Any]
    log_probs: NDArray[Any]


def from_workers(policy: Any, stack: WrapperStack, steps: int) -> Experience:
    """Run a NumPy copy of the actor in the workers, and then the whole policy once."""
    seen, stacks = stack.views()
    actor, pool = export(policy, seen), stack.base.pool
    noise = actor.sampler.noise(_generator(), (steps, pool.num_envs))
    rollout = pool.collect(actor, steps, inputs=noise, state=stacks or None)
    obs = views.from_record(rollout.record) if seen else rollout.obs
    actions = rollout.record.get("actions", rollout.actions)

    rows = map_leaves(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), obs)
    is_discrete = isinstance(policy.action_space, spaces.Discrete)
    flat = actions.ravel() if is_discrete else actions.reshape(steps * pool.num_envs, -1)
    results = []
    with torch.no_grad():
        for start in range(0, len(flat), _ROWS_AT_ONCE):
            some = itemgetter(slice(start, start + _ROWS_AT_ONCE))
            shown = obs_as_tensor(map_leaves(some, rows), policy.device)
            taken = torch.as_tensor(some(flat), device=policy.device)
            results.append(policy.evaluate_actions(shown, taken)[:2])
    values, log_probs = (
        torch.cat(each).cpu().numpy().reshape(steps, -1) for each in zip(*results, strict=True)
    )
    return Experience(rollout, obs, actions, values, log_probs)


def from_caller(policy: Any, stack: WrapperStack, steps: int) -> Experience:
    """Run the policy itself, for each group of workers when that is ready."""
    seen, stacks = stack.views()
    pool, device = stack.base.pool, policy.device

    def act(obs: Any, env_ids: Any, starts: Any, inputs: Any, state: Any = None) -> PolicyOutput:
        obs = views.shown(seen, obs, starts, state or {})
        _seed_torch(int(inputs[0]), device)
        actions, values, log_probs = policy(obs_as_tensor(obs, device))
        actions = actions.cpu().numpy()
        record = {"actions": actions, "values": values.flatten(), "log_probs": log_probs.flatten()}
        return PolicyOutput(_for_env(policy, actions), record | views.as_record(obs))

    # Groups come in an order that depends on timing, so each call has a seed of its own.
    generator = _generator()
    seeds = generator.integers(1 << 62, size=(steps, pool.num_envs))
    # A call costs much whatever its size. A second for each step pays, by running beside the other
    # half's step, only if steps are slow, as those that draw images are, and if it takes no core
    # from them.
    has_room = device.type != "cpu" or spare_cores(pool) > 0
    groups = 2 if has_room and _has_images(policy.observation_space) else 1
    with torch.no_grad(), threads_on_spare_cores(pool):
        rollout = pool.collect(
            act, steps, inputs=seeds, state=stacks or None, policy_in="caller", groups=groups
        )
    _seed_torch(int(generator.integers(1 << 62)), device)
    record = rollout.record
    obs = views.from_record(record)
    return Experience(rollout, obs, record["actions"], record["values"], record["log_probs"])


def _has_images(space: spaces.Space[Any]) -> bool:
    return any(len(leaf.shape or ()) == 3 for leaf in Tree(space).leaves)


def _for_env(policy: Any, actions: NDArray[Any]) -> Any:
    space = policy.action_space
    if not isinstance(space, spaces.Box):
        return actions
    if policy.squash_output:
        return policy.unscale_action(actions)
    return views.clip(actions, space.low, space.high)


def _generator() -> np.random.Generator:
    """Return a generator that follows from torch's, which is what SB3's `seed` fixes."""
    return np.random.default_rng(int(torch.randint(1 << 62, (), device="cpu")))


def _seed_torch(seed: int, device: torch.device) -> None:
    """Seed the generators in use. `torch.manual_seed` would visit every kind of device."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
