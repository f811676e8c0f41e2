"""Checks the arguments of a rollout, and divides its policy or its actions between the workers."""

import pickle
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stepwell._backends import pickling
from stepwell._backends.shared_pickles import SharedPickle
from stepwell._buffers.actions import ActionCodec, PackedActions
from stepwell._buffers.agents import Agents, fold_actions
from stepwell._buffers.table import Schema
from stepwell._buffers.tree import Tree
from stepwell._pool.partition import EnvSubset
from stepwell._protocol.commands import PolicySource
from stepwell._protocol.payloads import ByReference, Payload
from stepwell._util.generators import is_generator
from stepwell._util.nested import checked, map_leaves, without_tensor
from stepwell._worker.rollouts import generators


def policy_sources(
    policy: Callable[..., Any],
    steps: int,
    subset: EnvSubset,
    inputs: Any,
    state: Any,
    agents: Agents | None,
    travels: bool,
    is_shared: bool,
) -> list[PolicySource]:
    """Return a source for each part of `subset`. If the policy `travels`, it is pickled now.

    It `is_shared` if many copies of it will be in one process.
    """
    if not callable(policy):
        raise TypeError(f"policy must be a function of (obs, env_ids, episode_start): {policy!r}")
    if inputs is not None:
        inputs = checked(inputs, (steps, len(subset.env_ids)), "inputs", "steps, envs")
    if state is not None:
        state = checked(state, (len(subset.env_ids),), "state", "envs")
    payload, seeds = _pickled(policy, is_shared) if travels else (ByReference((policy, [])), [])
    # A policy that is sent its noise leaves the caller's generator as it is.
    torch = sys.modules.get("torch") if travels and inputs is None else None
    torch_seed = generators.draw_seed(torch.default_generator) if torch else None
    return [
        PolicySource(
            *(payload, seeds, part.env_ids),
            _copy_of(inputs, slice(None), list(part.positions)),
            _copy_of(state, list(part.positions)),
            *(agents, torch_seed),
        )
        for part in subset.parts
    ]


def action_sources(
    actions: Any, schema: Schema, codec: ActionCodec, subset: EnvSubset, agents: Agents | None
) -> list[list[PackedActions]]:
    """Return the actions of every step, for each part of `subset`."""
    steps = _by_step(without_tensor(actions), codec.tree, agents is not None)
    if agents:
        # Who acts at a later step is not known yet, so every possible agent needs an action.
        named = schema.agent_spaces.agents if schema.agent_spaces else ()
        everyone = dict.fromkeys(named, np.ones(len(subset.env_ids), np.bool_))
        steps = [fold_actions(agents, step, subset.env_ids, everyone.copy) for step in steps]
    return codec.pack_steps(steps, len(subset.env_ids), subset.positions)


def _by_step(actions: Any, tree: Tree, multi_agent: bool) -> Any:
    """Return a sequence with each step's batch, from one or from a nest of `[T, N, ...]`."""
    steps: Any
    try:
        if multi_agent and isinstance(actions, Mapping):
            lengths: set[int] = set()
            map_leaves(lambda leaf: lengths.add(len(leaf)), actions)
            (count,) = lengths
            steps = [map_leaves(lambda leaf, t=t: leaf[t], actions) for t in range(count)]
        elif isinstance(actions, Mapping | tuple) and not (tree.is_flat or multi_agent):
            (count,) = {len(leaf.pick(actions)) for leaf in tree.leaves}
            steps = [tree.row(actions, step) for step in range(count)]
        else:
            steps = actions if isinstance(actions, np.ndarray) else list(actions)
        if len(steps):
            return steps
    except (LookupError, TypeError, ValueError):
        pass
    raise ValueError(
        "actions must be [steps, envs, ...] with the same number of steps, one or more, at each "
        "leaf of the action space; or else a list with a batch for each step"
    )


def _copy_of(value: Any, *index: Any) -> Any:
    """Index each leaf. A list among the indices makes a copy, of an array as of a tensor."""
    return None if value is None else map_leaves(lambda leaf: leaf[index], value)


def _pickled(policy: Callable[..., Any], is_shared: bool) -> tuple[Payload, list[int]]:
    within: list[Any] = []

    def visit(value: Any) -> None:
        if is_generator(value):
            within.append(value)

    try:
        # The list is filled while the policy is pickled, and is pickled after it.
        value = policy, within
        payload: Payload = (
            SharedPickle(value, visit)
            if is_shared
            else pickling.Pickled(pickling.for_worker(value, visit))
        )
    except Exception as error:
        raise pickle.PicklingError(
            f"the policy can't be sent to the workers: {error}. "
            'Pass policy_in="caller" to run it in this process.'
        ) from error
    return payload, list(map(generators.draw_seed, within))
