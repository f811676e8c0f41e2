"""Hypothesis strategies for spaces, infos and call sequences."""

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tests.support.envs import Words
from tests.support.reference import Reset, Step

modes = st.sampled_from(AutoresetMode)
_keys = st.sampled_from("abcde")
_sizes = st.integers(1, 4)
_shapes = arrays.array_shapes(min_dims=0, max_dims=3, max_side=3)
_dtypes = st.sampled_from(["float16", "float32", "float64", "uint8", "int16", "int64", "bool"])


def _box(shape, dtype):
    return spaces.Box(0, 1 if dtype == "bool" else 100, shape, np.dtype(dtype).type)


_boxes = st.builds(_box, _shapes, _dtypes)
_discretes = st.builds(spaces.Discrete, _sizes, start=st.integers(-2, 2))
_fixed_size = st.one_of(
    _boxes,
    _discretes,
    st.builds(spaces.MultiDiscrete, st.lists(_sizes, min_size=1, max_size=3)),
    st.builds(spaces.MultiBinary, _sizes | st.lists(_sizes, min_size=1, max_size=2)),
)
_variable_size = st.one_of(
    st.builds(spaces.Text, _sizes, min_length=st.just(0)),
    st.builds(spaces.Sequence, _fixed_size, stack=st.booleans()),
    st.builds(spaces.Graph, st.just(spaces.Box(0, 1, (2,))), st.none() | _discretes),
    st.builds(spaces.OneOf, st.lists(_fixed_size, min_size=1, max_size=2)),
    st.builds(Words),
)
any_space = st.recursive(
    _fixed_size | _variable_size,
    lambda parts: (
        st.builds(spaces.Tuple, st.lists(parts, min_size=1, max_size=3))
        | st.builds(spaces.Dict, st.dictionaries(_keys, parts, min_size=1, max_size=3))
    ),
    max_leaves=5,
)


def _scalars(dtype):
    return arrays.from_dtype(np.dtype(dtype))


# A kind is itself a strategy, whose values Gymnasium can put in one column without loss.
_plain_kinds = st.one_of(
    st.sampled_from([st.booleans(), st.integers(-(2**63), 2**63 - 1), st.floats()]),
    st.sampled_from([st.none(), st.text(max_size=3), st.lists(st.integers(), max_size=2)]),
    st.builds(_scalars, _dtypes),
    st.builds(arrays.arrays, _dtypes, _shapes),
)


def _dicts_of(kinds):
    layouts = st.dictionaries(_keys, kinds, min_size=1, max_size=4)
    return layouts.map(lambda layout: st.fixed_dictionaries({}, optional=layout))


# Infos in which keys come and go, but each keeps to one kind of value.
regular_infos = _dicts_of(st.recursive(_plain_kinds, _dicts_of, max_leaves=4)).flatmap(
    lambda infos: st.lists(infos, min_size=2, max_size=7)
)

any_number = st.one_of(
    st.booleans(),
    st.integers(-3, 300),
    st.integers(-(2**65), 2**65),
    st.floats(),
    st.sampled_from(["float32", "int8", "uint8", "uint64"]).flatmap(_scalars),
)
any_info_value = st.one_of(
    any_number,
    st.none(),
    st.sampled_from(["", "1", "text"]),
    arrays.arrays(_dtypes, arrays.array_shapes(max_dims=2, max_side=2)),
)


def call_sequences(num_envs):
    """A seeded reset, then steps mixed with resets of every kind."""

    def each(values):
        return st.lists(values, min_size=num_envs, max_size=num_envs)

    seeds = st.integers(0, 2**40)
    resets = st.builds(
        Reset,
        seed=st.none() | seeds | each(st.none() | seeds),
        mask=st.none() | each(st.booleans()).filter(any),
        options=st.none() | st.just({"level": 2}),
    )
    rounds = st.lists(st.tuples(st.integers(0, 5), resets), min_size=1, max_size=5)

    def flatten(rounds):
        calls = [Reset(seed=0)]
        for steps, reset in rounds:
            calls += [Step()] * steps + [reset]
        return [*calls, Step(), Step()]

    return rounds.map(flatten)
