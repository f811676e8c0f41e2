"""Chooses the actions of each step of a rollout, for the rows of one command."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from stepwell._buffers.actions import ActionCodec, PackedActions, is_raw
from stepwell._buffers.agents import acting_masks, fold_actions
from stepwell._buffers.buffers import Buffers
from stepwell._buffers.columns import Rows, copier
from stepwell._buffers.copying import copy_value
from stepwell._buffers.table import Schema
from stepwell._protocol.commands import Collect, PolicySource
from stepwell._util.nested import checked, map_leaves, without_tensor
from stepwell._worker.rollouts import generators

_ALL: list[Rows] = [slice(None)]


@dataclass(slots=True)
class PolicyOutput:
    """What a policy returns to `Pool.collect`, when it has more to say than actions.

        def policy(obs, env_ids, episode_start, state):
            actions, log_probs, state = network(obs, state * ~episode_start[:, None])
            return PolicyOutput(actions, {"log_prob": log_probs}, state)

    Attributes:
        actions: A batch of actions, as for `Pool.step`.
        record: Arrays with a row for each environment, which `Rollout.record` gathers by name.
            Every call must give the same names and shapes.
        state: What the next call gets as `state`. `None` leaves that as it is.
    """

    __module__ = "stepwell"

    actions: Any
    record: Mapping[str, Any] | None = None
    state: Any = None


class Actor(Protocol):
    """The source of one block's actions. Its attributes are those of the latest `act`."""

    record: dict[str, NDArray[Any]] | None
    state: Any

    def act(self, step: int) -> PackedActions: ...


def actor_for(
    command: Collect,
    schema: Schema,
    buffers: Buffers,
    where: Rows,
    before_policy: Callable[[int | None], None] | None = None,
) -> Actor:
    """Return the actor of a command, whose environments are the rows `where` of `buffers`.

    `before_policy` comes before each call of a policy. The first time, it gets any seed for torch.
    """
    if isinstance(source := command.source, PolicySource):
        return _PolicyActor(source, command.steps.start, schema, buffers, where, before_policy)
    assert source is not None
    return _GivenActions(source)


def lendable(actions: PackedActions) -> PackedActions:
    """Return actions that an environment may change without changing those that are recorded."""
    return actions if is_raw(actions) else copy_value(actions)


def open_policy(source: PolicySource, first_step: int) -> Callable[..., Any]:
    """Return a source's policy, with the random generators within it seeded anew."""
    opened: tuple[Callable[..., Any], list[Any]] = source.policy.open()
    policy, within = opened
    for generator, seed in zip(within, source.seeds, strict=True):
        generators.reseed(generator, seed, source.env_ids[0], first_step)
    return policy


def actions_of(output: Any) -> Any:
    """Return just the actions in what a policy has returned, with arrays for tensors."""
    return _without_tensors(output.actions if type(output) is PolicyOutput else output)


class _GivenActions:
    record: dict[str, NDArray[Any]] | None = None
    state = None

    def __init__(self, actions: list[PackedActions]) -> None:
        self.act: Any = actions.__getitem__


class _PolicyActor:
    """Shows the user's policy its rows, and checks what it returns."""

    def __init__(
        self,
        source: PolicySource,
        first_step: int,
        schema: Schema,
        buffers: Buffers,
        where: Rows,
        before: Callable[[int | None], None] | None,
    ) -> None:
        self._before, self._torch_seed = before, None
        if source.torch_seed is not None:
            self._torch_seed = generators.derived(source.torch_seed, source.env_ids[0], first_step)
        self.record: dict[str, NDArray[Any]] | None = None
        self.state = source.state
        self._source, self._first_step = source, first_step
        self._policy: Callable[..., Any] | None = None
        self._env_ids = np.array(source.env_ids, np.int64)
        self._env_ids.flags.writeable = False
        self._observe = buffers.observations.reader(where, copy=True)
        self._read_starts = copier(buffers.episode_start, where)
        self._pack = ActionCodec(schema.action_space).pack
        self._record_shapes: dict[str, tuple[int, ...]] | None = None
        if source.agents:
            self._acting = partial(acting_masks, source.agents, buffers, where, schema.with_finals)

    def act(self, step: int) -> PackedActions:
        source, obs, keywords = self._source, self._observe(), {}
        if source.agents:
            obs = source.agents.observations(obs)[0]
        if source.inputs is not None:
            keywords["inputs"] = map_leaves(itemgetter(step), source.inputs)
        if self.state is not None:
            keywords["state"] = self.state
        policy = self._policy or self._open()
        if self._before:
            self._before(self._torch_seed)
            self._torch_seed = None
        output = policy(obs, self._env_ids, self._read_starts(), **keywords)

        actions, record, state = output, None, None
        if type(output) is PolicyOutput:
            actions, record, state = output.actions, output.record, output.state
        if type(actions) is not np.ndarray:
            actions = _without_tensors(actions)
        if source.agents:
            actions = fold_actions(source.agents, actions, source.env_ids, self._acting)
        (packed,) = self._pack(actions, len(source.env_ids), _ALL)
        if record or self._record_shapes != {}:
            self.record = self._checked_record(record or {})
        if state is not None:
            if self.state is None:
                raise ValueError("the policy returned a state, so give collect its first `state`")
            self.state = checked(state, (len(source.env_ids),), "the policy's state", "envs")
        return packed

    def _open(self) -> Callable[..., Any]:
        """Load the policy. Only now, so that an error in doing so counts as the policy's."""
        self._policy = open_policy(self._source, self._first_step)
        return self._policy

    def _checked_record(self, record: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
        """Return a copy, since the policy may fill the same arrays again."""
        if type(record) is not dict and not isinstance(record, Mapping):
            raise TypeError(f"the policy's record must be a dict of arrays, not {type(record)}")
        arrays, shapes = {}, {}
        for name, value in record.items():
            array = value.copy() if type(value) is np.ndarray else np.array(without_tensor(value))
            arrays[name], shapes[name] = array, array.shape
        if shapes != self._record_shapes:
            if self._record_shapes is not None:
                raise ValueError(
                    f"the policy's record has the shapes {shapes}, but had {self._record_shapes}"
                )
            for name, array in arrays.items():
                checked(array, (len(self._env_ids),), f"the policy's record[{name!r}]", "envs")
            self._record_shapes = shapes
        return arrays


def _without_tensors(actions: Any) -> Any:
    """Return actions with arrays for tensors. Dicts and tuples of other kinds may be actions."""
    if type(actions) is dict:
        return {key: _without_tensors(item) for key, item in actions.items()}
    if type(actions) is tuple:
        return tuple(map(_without_tensors, actions))
    return without_tensor(actions)
