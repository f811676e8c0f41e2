"""Reading the plain data of a user's module."""

import dataclasses
import enum
import json
from types import SimpleNamespace

import numpy as np
import pytest

import stepwell
from stepwell._envs.sharing import module_values
from stepwell._envs.sharing.module_values import MAPPING, NAMESPACE, OPAQUE, Reader


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Physics:
    g: float = 9.8


class World:
    clock = 0
    _hidden = 1


def read(private=False, **values):
    found = Reader(private).read({"__name__": __name__, **values})
    return {"".join(path[1:]): text for path, text in found.items()}


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (1.5, "1.5"),
        ("a", "'a'"),
        (None, "None"),
        (Colour.RED, "Colour.RED"),
        ([1, (2, 3)], "[1, (2, 3)]"),
        ({"b", "a"}, "{'a', 'b'}"),
        (np.arange(2), "array([0, 1])"),
        (object(), OPAQUE),
        ([object()], OPAQUE),
        (np.zeros(1000), OPAQUE),
        (list(range(1000)), OPAQUE),
    ],
    ids=lambda it: type(it).__name__,
)
def test_plain_values_are_shown_and_others_are_not(value, text):
    assert read(x=value) == {".x": text}


def test_containers_and_the_modules_own_classes_are_opened():
    found = read(cfg={"a": SimpleNamespace(b=Physics())}, World=World, Other=json.JSONEncoder)
    assert module_values.is_reference(found.pop(".World"))
    assert module_values.is_reference(found.pop(".Other"))
    assert found == {
        ".cfg": MAPPING,
        ".cfg['a']": NAMESPACE,
        ".cfg['a'].b": NAMESPACE,
        ".cfg['a'].b.g": "9.8",
        ".World.clock": "0",
    }


def test_private_names_are_read_only_when_asked_for():
    assert read(_x=1) == {}
    assert read(private=True, _x=1) == {"._x": "1"}


@pytest.mark.parametrize(
    "pair", [("x" * 500 + "a", "x" * 500 + "b"), (10**5000, 10**5000 + 1)], ids=["text", "number"]
)
def test_long_values_are_shortened_and_still_told_apart(pair):
    first, second = (read(x=value)[".x"] for value in pair)
    assert first != second
    assert len(first) < 100


def test_a_value_that_contains_itself_ends():
    loop = {}
    loop["again"] = loop
    assert list(read(x=loop).values())[-1] == OPAQUE


def test_a_lazy_object_is_not_woken():
    class Lazy:
        def __getattribute__(self, name):
            raise AssertionError(f"{name} was read")

    assert read(x=Lazy()) == {".x": OPAQUE}


def test_only_the_users_source_files_are_their_own():
    assert module_values.is_own(__file__)
    others = json.__file__, np.__file__, stepwell.__file__, "/home/fast.so", None
    assert [file for file in others if module_values.is_own(file)] == []


def test_counting_up_needs_two_whole_numbers():
    assert module_values.counts_up("9", "10")
    pairs = ("10", "9"), ("1", "1"), ("1.0", "2.0"), (None, "1"), ("'a'", "'b'")
    assert [pair for pair in pairs if module_values.counts_up(*pair)] == []
