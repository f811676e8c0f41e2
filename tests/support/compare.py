"""Exact comparison of results: types, dtypes, shapes and bits."""

import numpy as np


def assert_identical(actual, expected, where="result"):
    """Fails, naming the place, unless the two are the same all the way down."""
    assert type(actual) is type(expected), f"{where}: type {type(actual)}, not {type(expected)}"
    if isinstance(expected, dict):
        assert set(actual) == set(expected), f"{where}: keys {list(actual)}, not {list(expected)}"
        for key in expected:
            assert_identical(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, tuple | list):
        assert len(actual) == len(expected), f"{where}: length {len(actual)}, not {len(expected)}"
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_identical(*pair, f"{where}[{index}]")
    elif isinstance(expected, np.ndarray | np.generic | float):
        _assert_identical_arrays(np.asarray(actual), np.asarray(expected), where)
    else:
        assert actual == expected, f"{where}: {actual!r}, not {expected!r}"


def _assert_identical_arrays(actual, expected, where):
    assert actual.dtype == expected.dtype, f"{where}: dtype {actual.dtype}, not {expected.dtype}"
    assert actual.shape == expected.shape, f"{where}: shape {actual.shape}, not {expected.shape}"
    if expected.dtype == object:
        assert_identical(actual.tolist(), expected.tolist(), where)
    else:
        # Bytes, because `==` confuses 0.0 with -0.0 and rejects every NaN.
        assert actual.tobytes() == expected.tobytes(), f"{where}: {actual!r}, not {expected!r}"
