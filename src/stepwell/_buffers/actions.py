"""Checks a batch of actions, splits it between workers, and unpacks each worker's part.

Nothing is cast. An array travels as its dtype and bytes, and any other sequence as the caller's
own values, so an environment gets what it would get from a plain loop, in memory it may keep.
An action may have more or fewer axes of length one than its space, and arrives with its own.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Discrete
from gymnasium.vector.utils import batch_space, iterate
from numpy.typing import NDArray

from stepwell._buffers.columns import Rows, rows_of
from stepwell._buffers.copying import copy_value
from stepwell._buffers.tree import Leaf, Tree
from stepwell._errors import basic_type, error_of
from stepwell._util.nested import long_axes

_PackedLeaf: TypeAlias = tuple[str, bytes] | list[Any]
PackedActions: TypeAlias = _PackedLeaf | tuple[int, list[_PackedLeaf]]

_PLAIN_TYPES = frozenset({str, bytes, int, float})
_INT64: Any = np.dtype(np.int64).char
_RAW_DTYPES = {np.dtype(code): np.dtype(code).char for code in "?bBhHiIqQlLefd"}


@dataclass(frozen=True, slots=True)
class OnePerEnv:
    """Marks actions as a sequence with one whole action for each environment.

    A pool otherwise takes actions nested like the action space, with a batch at each leaf. For a
    `Dict` space and two environments, these are the same step:

        pool.step({"move": [0, 2], "jump": [1, 0]})
        pool.step(OnePerEnv([{"move": 0, "jump": 1}, {"move": 2, "jump": 0}]))
    """

    actions: Any


class ActionCodec:
    """Packs the actions of one space for workers, and unpacks them there.

    Pass `packed_is_kept` if packed actions are used again after the step, as by a journal.
    Environments then get copies, which they may change.
    """

    def __init__(self, space: Space[Any], packed_is_kept: bool = False) -> None:
        self._packed_is_kept = packed_is_kept
        self.tree = Tree(space)
        self._only_leaf = self.tree.leaves[0] if self.tree.is_flat else None
        shape = self._only_leaf.shape if self._only_leaf else None
        self._raw_shape = (-1,) if shape is None or 0 in shape else shape  # -1 matches no array.
        self._is_discrete = isinstance(space, Discrete)
        # NumPy scalars are immutable, and cheaper to look up than to make.
        self._int64 = lru_cache(4096)(np.int64)

    def pack(self, actions: Any, count: int, parts: list[Rows]) -> Sequence[PackedActions]:
        """Check the actions of `count` environments, and pack those at each part's positions."""
        if (
            type(actions) is np.ndarray
            and actions.shape == (count, *self._raw_shape)
            and (code := _RAW_DTYPES.get(actions.dtype))
        ):
            return [(code, actions[part].tobytes()) for part in parts]
        if type(actions) is OnePerEnv:
            return self._pack_whole(actions.actions, count, parts)
        if self._only_leaf is not None:
            return _pack_leaf(self._only_leaf, actions, count, parts)
        by_leaf = [
            _pack_leaf(leaf, _pick(leaf, actions), count, parts) for leaf in self.tree.leaves
        ]
        return [
            (len(rows_of(part, count)), [packed[index] for packed in by_leaf])
            for index, part in enumerate(parts)
        ]

    def pack_steps(
        self, steps: Sequence[Any] | NDArray[Any], count: int, parts: list[Rows]
    ) -> list[list[PackedActions]]:
        """Check and pack the actions of many steps, and return a list of steps for each part."""
        if (
            type(steps) is np.ndarray
            and steps.shape[1:] == (count, *self._raw_shape)
            and (code := _RAW_DTYPES.get(steps.dtype))
        ):
            rows = [np.ascontiguousarray(steps[:, part]).reshape(len(steps), -1) for part in parts]
            return [[(code, data) for data in _bytes_of_rows(own)] for own in rows]
        by_step = []
        for step, actions in enumerate(steps):
            try:
                by_step.append(self.pack(actions, count, parts))
            except ValueError as error:
                error.add_note(f"That is step {step} of the actions, which are [steps, envs, ...].")
                raise
        return [list(own) for own in zip(*by_step, strict=True)]

    def unpack(self, packed: Any) -> Any:
        """Return an iterable of one action for each environment."""
        if self._packed_is_kept and (type(packed) is list or type(packed[0]) is int):
            packed = copy_value(packed)
        if self._only_leaf is not None:
            if self._is_discrete and type(packed) is tuple and packed[0] == _INT64:
                return map(self._int64, memoryview(packed[1]).cast(_INT64))
            return _unpack_leaf(self._only_leaf, packed)
        if type(packed) is list:
            return packed
        count, by_leaf = packed
        columns = list(map(_unpack_leaf, self.tree.leaves, by_leaf))
        return map(self.tree.join, zip(*columns, strict=True) if columns else [()] * count)

    def stack(self, steps: Sequence[PackedActions]) -> NDArray[Any] | None:
        """Return the actions as an array `[step, environment, ...]`, if all are of one dtype."""
        raw: Any = steps
        if not are_raw(raw):
            return None
        flat = np.frombuffer(b"".join(map(itemgetter(1), raw)), raw[0][0])
        return flat.reshape(len(steps), -1, *self._raw_shape)

    def _pack_whole(self, actions: Any, count: int, parts: list[Rows]) -> Sequence[PackedActions]:
        """Pack the contents of a `OnePerEnv`."""
        if self._only_leaf is not None:
            if self._only_leaf.shape is None:
                return _split(_listed("actions", actions, count), parts)
            return self.pack(actions, count, parts)
        try:
            values = _listed("actions", actions, count)
            for leaf in self.tree.leaves:
                _check_shapes(leaf, [_pick_from_one(leaf, *it) for it in enumerate(values)])
        except ValueError:
            with suppress(ValueError):  # What fits only as a batch at each leaf is one.
                return self.pack(actions, count, parts)
            raise
        return _split(values, parts)


def is_raw(packed: Any) -> bool:
    """Return whether packed actions are all bytes, text or numbers, and no object of the user's."""
    if type(packed) is list:
        return _PLAIN_TYPES.issuperset(map(type, packed))
    return type(packed) is tuple and (type(packed[0]) is str or all(map(is_raw, packed[1])))


def are_raw(steps: Sequence[Any]) -> bool:
    """Return whether each step's packed actions are the bytes of one array, all of one dtype."""
    if set(map(type, steps)) != {tuple}:
        return False
    codes = set(map(itemgetter(0), steps))
    return len(codes) == 1 and type(codes.pop()) is str


def slice_of(packed: Any, start: int, stop: int, count: int) -> PackedActions:
    """Return the actions from `start` to `stop`, out of `count` that were packed together."""
    if type(packed) is list:
        return packed[start:stop]
    head, body = packed
    if type(head) is str:
        size = len(body) // count
        return head, body[start * size : stop * size]
    leaves: Any = [slice_of(leaf, start, stop, count) for leaf in body]
    return stop - start, leaves


def _bytes_of_rows(array: NDArray[Any]) -> list[bytes]:
    rows: list[bytes] = array.view(f"V{array[0].nbytes}").ravel().tolist()
    return rows


def _pick(leaf: Leaf, actions: Any) -> Any:
    """Return one leaf's batch from actions that are nested like the space."""
    try:
        return leaf.pick(actions)
    except (LookupError, TypeError) as error:
        raise error_of(
            (ValueError, basic_type(error)),
            f"{leaf.label('actions')} is missing: give actions nested like the action space, "
            "with a batch at each leaf",
        ) from None


def _pick_from_one(leaf: Leaf, position: int, action: Any) -> Any:
    """Return one leaf's value from the action at a position of the call."""
    try:
        return leaf.pick(action)
    except (LookupError, TypeError) as error:
        raise error_of(
            (ValueError, basic_type(error)),
            f"{leaf.label(f'actions[{position}]')} is missing: give an action for each "
            "environment, each nested like the action space",
        ) from None


def _pack_leaf(leaf: Leaf, actions: Any, count: int, parts: list[Rows]) -> list[_PackedLeaf]:
    """Check one leaf's batch, and pack each part as bytes if it can be, or else as a list."""
    if leaf.shape is not None:
        if type(actions) is not np.ndarray and hasattr(actions, "__array__"):
            with suppress(RuntimeError, TypeError):  # A tensor that NumPy can't read is iterated.
                actions = np.asarray(actions)
        is_array = type(actions) is np.ndarray and actions.dtype in _RAW_DTYPES
        if is_array and actions.shape == (count, *leaf.shape) and actions.size:
            code = actions.dtype.char
            return [(code, actions[part].tobytes()) for part in parts]
        if is_array and actions.ndim and len(actions) != count:
            raise _wrong_shape(leaf, actions.shape, count)
    elif batch_space.dispatch(type(leaf.space)) is not batch_space.dispatch(Space):
        actions = iterate(batch_space(leaf.space, count), actions)  # It batches in its own way.
    values = _listed(leaf.label("actions"), actions, count)
    _check_shapes(leaf, values)
    return _split(values, parts)


def _split(values: list[Any], parts: list[Rows]) -> list[_PackedLeaf]:
    """Return a list of copies of the values for each part."""
    if not _PLAIN_TYPES.issuperset(map(type, values)):
        values = list(map(copy_value, values))
    return [values[it] if type(it) is slice else [values[at] for at in it] for it in parts]


def _listed(label: str, actions: Any, count: int) -> list[Any]:
    """Return the actions as a list, or raise if there is not one for each environment."""
    if type(actions) is list and len(actions) == count:
        return actions
    iterator = None
    if not isinstance(actions, str | Mapping):
        with suppress(TypeError):
            iterator = iter(actions)
    if iterator is None:
        message = f"{label} must hold an action for each of {count} environments"
        raise error_of((ValueError, TypeError), message)
    values = list(iterator)
    if len(values) != count:
        raise ValueError(f"{label} holds {len(values)} actions for {count} environments")
    return values


def _check_shapes(leaf: Leaf, values: list[Any]) -> None:
    """Raise unless each value has the leaf's shape, apart from axes of length one."""
    if leaf.shape is None or (not leaf.shape and set(map(type, values)) == {int}):
        return
    try:
        shapes = {tuple(np.shape(value)) for value in values}
    except ValueError:
        shapes = set()
    if {long_axes(shape) for shape in shapes} == {long_axes(leaf.shape)}:
        return
    if len(shapes) == 1:
        raise _wrong_shape(leaf, (len(values), *shapes.pop()), len(values))
    raise ValueError(f"{leaf.label('actions')} differ in shape; each must be {leaf.shape}")


def _wrong_shape(leaf: Leaf, shape: tuple[int, ...], count: int) -> ValueError:
    return ValueError(
        f"{leaf.label('actions')} has shape {shape}, but {count} environments "
        f"with the action space {leaf.space} need shape {(count, *(leaf.shape or ()))}"
    )


def _unpack_leaf(leaf: Leaf, packed: Any) -> Any:
    if type(packed) is list:
        return packed
    code, data = packed
    flat = np.frombuffer(bytearray(data), code)
    return flat.reshape(-1, *leaf.shape) if leaf.shape else flat
