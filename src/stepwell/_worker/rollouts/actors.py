"""Chooses the actions of each step of a run, for the rows of one command."""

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
from stepwell._protocol.commands import PolicySource, Run
from stepwell._util.nested import checked, map_leaves, without_tensor
from stepwell._worker.rollouts import generators
from stepwell._worker.rollouts.chunks import Chunks

_ALL: list[Rows] = [slice(None)]


@dataclass(slots=True)
class PolicyOutput:
    """Holds a policy's actions for `Pool.collect`, with its next state and values to record.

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

    def act(self, step: int) -> Any:
        """Return `PackedActions`, or `Chunks` if the run is chunked."""


def actor_for(
    command: Run,
    schema: Schema,
    buffers: Buffers,
    where: Rows,
    before_policy: Callable[[int | None], None] | None = None,
) -> Actor:
    """Return the actor of a rollout, whose environments are the rows `where` of `buffers`."""
    if isinstance(source := command.source, PolicySource):
        policy = Policy(source, command.steps.start, before_policy)
        return _RolloutActor(policy, schema, buffers, where)
    assert isinstance(source, list)
    return GivenActions(source)


def lendable(actions: PackedActions) -> PackedActions:
    """Return actions that an environment may change without changing those that are recorded."""
    return actions if is_raw(actions) else copy_value(actions)


def actions_of(output: Any) -> Any:
    """Return just the actions in what a policy has returned, with arrays for tensors."""
    return _without_tensors(output.actions if type(output) is PolicyOutput else output)


class GivenActions:
    """Is the actor for actions that are known already."""

    record: dict[str, NDArray[Any]] | None = None
    state = None

    def __init__(self, actions: list[Any]) -> None:
        self.act: Any = actions.__getitem__


class Policy:
    """Holds one copy of the user's policy, whose random generators are seeded for `first_step`.

    `before` comes before each call of it. The first time, it gets any seed for torch.
    """

    def __init__(
        self, source: PolicySource, first_step: int, before: Callable[[int | None], None] | None
    ) -> None:
        self.source, self._first_step, self._before = source, first_step, before
        self._function: Callable[..., Any] | None = None
        self._torch_seed = None
        if source.torch_seed is not None:
            self._torch_seed = generators.derived(source.torch_seed, source.env_ids[0], first_step)

    @property
    def is_open(self) -> bool:
        return self._function is not None

    def ready(self) -> Callable[..., Any]:
        """Return the function, for one call."""
        function = self._function or self._open()
        if self._before:
            self._before(self._torch_seed)
            self._torch_seed = None
        return function

    def _open(self) -> Callable[..., Any]:
        """Load the policy. Only now, so that an error in doing so counts as the policy's."""
        source = self.source
        opened: tuple[Callable[..., Any], list[Any]] = source.policy.open()
        function, within = opened
        for generator, seed in zip(within, source.seeds, strict=True):
            generators.reseed(generator, seed, source.env_ids[0], self._first_step)
        self._function = function
        return function


class PolicyActor:
    """Shows a policy the rows `where` of `buffers`, and checks the actions that it returns."""

    record: dict[str, NDArray[Any]] | None = None
    state: Any = None

    def __init__(
        self,
        policy: Policy,
        schema: Schema,
        buffers: Buffers,
        where: Rows,
        env_ids: list[int],
        is_chunked: bool = False,
    ) -> None:
        self._policy, self._agents, self._is_chunked = policy, policy.source.agents, is_chunked
        self._env_ids, self._id_array = env_ids, np.array(env_ids, np.int64)
        self._observe = buffers.observations.reader(where, copy=True)
        self._read_starts = copier(buffers.episode_start, where)
        self._codec = ActionCodec(schema.action_space)
        if self._agents:
            self._acting = partial(acting_masks, self._agents, buffers, where, schema.with_finals)

    def act(self, step: int) -> Any:
        actions = actions_of(self._ask(self._id_array.copy(), {}))
        if self._is_chunked:
            return Chunks.checked(actions, self._codec.tree, len(self._env_ids))
        return self._packed(actions)

    def _ask(self, env_ids: NDArray[np.int64], keywords: dict[str, Any]) -> Any:
        obs = self._observe()
        if self._agents:
            obs = self._agents.observations(obs)[0]
        return self._policy.ready()(obs, env_ids, self._read_starts(), **keywords)

    def _packed(self, actions: Any) -> PackedActions:
        if self._agents:
            actions = fold_actions(self._agents, actions, self._env_ids, self._acting)
        return self._codec.pack(actions, len(self._env_ids), _ALL)[0]


class _RolloutActor(PolicyActor):
    """Also gives the policy its inputs and its state, and checks what it records."""

    def __init__(self, policy: Policy, schema: Schema, buffers: Buffers, where: Rows) -> None:
        super().__init__(policy, schema, buffers, where, policy.source.env_ids)
        self._id_array.flags.writeable = False  # Every step gives the same array.
        self._inputs, self.state = policy.source.inputs, policy.source.state
        self._record_shapes: dict[str, tuple[int, ...]] | None = None

    def act(self, step: int) -> PackedActions:
        keywords = {}
        if self._inputs is not None:
            keywords["inputs"] = map_leaves(itemgetter(step), self._inputs)
        if self.state is not None:
            keywords["state"] = self.state
        actions, record, state = self._ask(self._id_array, keywords), None, None
        if type(actions) is PolicyOutput:
            actions, record, state = actions.actions, actions.record, actions.state
        packed = self._packed(actions if type(actions) is np.ndarray else _without_tensors(actions))
        if record or self._record_shapes != {}:
            self.record = self._checked_record(record or {})
        if state is not None:
            if self.state is None:
                raise ValueError("the policy returned a state, so give collect its first `state`")
            self.state = checked(state, (len(self._env_ids),), "the policy's state", "envs")
        return packed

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
