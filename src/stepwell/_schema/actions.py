"""Checks a batch of actions, splits it between shards, and unpacks each share.

Nothing is cast. An array travels as its dtype and bytes, and any other sequence as the caller's
own values, so an environment gets what it would get from a plain loop, in memory it may keep.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Discrete
from gymnasium.vector.utils import batch_space, iterate

from stepwell._schema.columns import Rows, rows_of
from stepwell._schema.snapshot import snapshot
from stepwell._schema.tree import Leaf, Tree

_PackedLeaf: TypeAlias = tuple[str, bytes] | list[Any]
PackedActions: TypeAlias = _PackedLeaf | tuple[int, list[_PackedLeaf]]

_INT64: Any = np.dtype(np.int64).char
_RAW_DTYPES = frozenset(map(np.dtype, "?bBhHiIlLqQefd"))


class ActionCodec:
    def __init__(self, space: Space[Any], packed_is_kept: bool = False) -> None:
        """If `packed_is_kept`, as by a journal, environments get copies that they may change."""
        self._packed_is_kept = packed_is_kept
        self._tree = Tree(space)
        self._only_leaf = self._tree.leaves[0] if self._tree.is_flat else None
        self._is_discrete = isinstance(space, Discrete)
        # NumPy scalars are immutable, and cheaper to look up than to make.
        self._int64 = lru_cache(4096)(np.int64)

    def pack(self, actions: Any, count: int, shares: list[Rows]) -> tuple[Sequence[Any], bool]:
        """Returns the `PackedActions` of each share, and whether they hold only builtin types."""
        if self._only_leaf is not None:
            packed = _pack_leaf(self._only_leaf, actions, count, shares)
            return packed, type(packed[0]) is tuple
        by_leaf = [
            _pack_leaf(leaf, _pick(leaf, actions), count, shares) for leaf in self._tree.leaves
        ]
        nested = [
            (len(rows_of(share, count)), [packed[index] for packed in by_leaf])
            for index, share in enumerate(shares)
        ]
        return nested, all(type(packed[0]) is tuple for packed in by_leaf)

    def raw_code(self, actions: np.ndarray[Any, Any], count: int) -> str | None:
        """The dtype code, if `actions` is one array of the right shape that can travel as bytes."""
        shape = self._only_leaf.shape if self._only_leaf else None
        if shape is None or actions.shape != (count, *shape) or actions.dtype not in _RAW_DTYPES:
            return None
        return str(actions.dtype.char)

    def unpack(self, packed: Any) -> Any:
        """An iterable of one action per environment."""
        if self._packed_is_kept and (type(packed) is list or type(packed[0]) is int):
            packed = snapshot(packed)
        if self._only_leaf is not None:
            if self._is_discrete and type(packed) is tuple and packed[0] == _INT64:
                return map(self._int64, memoryview(packed[1]).cast(_INT64))
            return _unpack_leaf(self._only_leaf, packed)
        count, by_leaf = packed
        columns = list(map(_unpack_leaf, self._tree.leaves, by_leaf))
        return map(self._tree.join, zip(*columns, strict=True) if columns else [()] * count)


def _pick(leaf: Leaf, actions: Any) -> Any:
    try:
        return leaf.pick(actions)
    except (LookupError, TypeError):
        raise ValueError(
            f"{leaf.label('actions')} is missing: give actions nested like the action space, "
            "with a batch at each leaf"
        ) from None


def _pack_leaf(leaf: Leaf, actions: Any, count: int, shares: list[Rows]) -> list[_PackedLeaf]:
    if leaf.shape is not None:
        if type(actions) is not np.ndarray and hasattr(actions, "__array__"):
            actions = np.asarray(actions)
        if type(actions) is np.ndarray and actions.dtype in _RAW_DTYPES:
            if actions.shape != (count, *leaf.shape):
                raise _wrong_shape(leaf, actions.shape, count)
            code = actions.dtype.char
            return [(code, actions[share].tobytes()) for share in shares]
    values = _checked_values(leaf, actions, count)
    return [[snapshot(values[row]) for row in rows_of(share, count)] for share in shares]


def _checked_values(leaf: Leaf, actions: Any, count: int) -> list[Any]:
    label = leaf.label("actions")
    if batch_space.dispatch(type(leaf.space)) is not batch_space.dispatch(Space) and (
        leaf.shape is None
    ):
        actions = iterate(batch_space(leaf.space, count), actions)  # It batches in its own way.
    if not isinstance(actions, Iterable) or isinstance(actions, str | Mapping):
        raise ValueError(f"{label} must hold an action for each of {count} environments")
    values = list(actions)
    if len(values) != count:
        raise ValueError(f"{label} holds {len(values)} actions for {count} environments")
    if leaf.shape is not None and (leaf.shape or set(map(type, values)) != {int}):
        try:
            shape = np.shape(values)
        except ValueError:
            raise ValueError(f"{label} differ in shape; each must be {leaf.shape}") from None
        if shape[1:] != leaf.shape:
            raise _wrong_shape(leaf, shape, count)
    return values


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
