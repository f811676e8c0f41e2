"""Takes `Dict` and `Tuple` spaces apart into leaves, and puts values back together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gymnasium import Space, spaces

_FIXED_SIZE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


@dataclass(frozen=True, slots=True)
class Leaf:
    """Describes a space that is no `Dict` or `Tuple`, and the keys that lead to it."""

    path: tuple[Any, ...]
    space: Space[Any]
    shape: tuple[int, ...] | None
    """`None` where values vary in size."""

    def pick(self, value: Any) -> Any:
        """Return this leaf's part of a value, or a batch, that is nested like the whole space."""
        for key in self.path:
            value = value[key]
        return value

    def label(self, root: str) -> str:
        """Return the leaf's name for a message, such as `observation['camera'][0]`."""
        return root + "".join(f"[{key!r}]" for key in self.path)


class Tree:
    """Converts between single values of a space and batches, however the space is nested.

    A batch is nested like the space, with an entry for each environment at every leaf:

        tree = Tree(Dict(move=Discrete(3)))
        batch = tree.stack([{"move": 0}, {"move": 2}])  # {"move": [0, 2]}
        tree.row(batch, 1)  # {"move": 2}

    Attributes:
        space: The space of one environment's value.
        leaves: The spaces within it that are no `Dict` or `Tuple`, depth first.
        is_flat: Whether the space is itself the only leaf.
    """

    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        self.leaves = tuple(_leaves(space, ()))
        self.is_flat = not isinstance(space, spaces.Dict | spaces.Tuple)
        one_level = isinstance(space, spaces.Dict) and [(key,) for key in space] == [
            leaf.path for leaf in self.leaves
        ]
        self.keys = [leaf.path[0] for leaf in self.leaves] if one_level else None
        """The keys, if the space is a `Dict` of leaves, which is the commonest nesting."""

    def join(self, values: Sequence[Any]) -> Any:
        """Nest one value for each of `leaves` in the shape of the space."""
        if self.keys:
            return dict(zip(self.keys, values))  # noqa: B905
        return values[0] if self.is_flat else _nest(self.space, iter(values))

    def row(self, batch: Any, row: int) -> Any:
        """Return one environment's value from a batch. Its arrays may be views of the batch."""
        if self.is_flat:
            return batch[row]
        return self.join([leaf.pick(batch)[row] for leaf in self.leaves])

    def stack(self, values: Sequence[Any]) -> Any:
        """Return a batch of these values, with a list at each leaf, so that none is cast."""
        try:
            return self.join([[leaf.pick(value) for value in values] for leaf in self.leaves])
        except (LookupError, TypeError):
            raise ValueError(f"each of {values!r} must be nested like {self.space}") from None


def _leaves(space: Space[Any], path: tuple[Any, ...]) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict):
        for key, subspace in space.spaces.items():
            yield from _leaves(subspace, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, subspace in enumerate(space.spaces):
            yield from _leaves(subspace, (*path, index))
    else:
        yield Leaf(path, space, space.shape if isinstance(space, _FIXED_SIZE) else None)


def _nest(space: Space[Any], values: Iterator[Any]) -> Any:
    # `Dict` and `Tuple` are abstract collections, for which `isinstance` is slow.
    bases = type(space).__mro__
    if spaces.Dict in bases:
        return {key: _nest(subspace, values) for key, subspace in space.spaces.items()}  # type: ignore[attr-defined]
    if spaces.Tuple in bases:
        return tuple([_nest(subspace, values) for subspace in space.spaces])  # type: ignore[attr-defined]
    return next(values)
