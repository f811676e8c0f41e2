"""How workers are shared out between nodes."""

import pytest

from stepwell._backends.ray.placement import Demand, share_out, shortage, usable_cpus

FREE = {"a": {"CPU": 8, "GPU": 1}, "b": {"CPU": 2.5}, "c": {"CPU": 8}, "d": {}}


@pytest.mark.parametrize(
    ("options", "workers", "expected"),
    [
        ({}, 1, {"c": 1}),
        ({}, 3, {"a": 1, "b": 1, "c": 1}),
        ({}, 11, {"a": 4, "b": 2, "c": 5}),
        ({}, 99, {"a": 8, "b": 2, "c": 8}),
        ({"num_gpus": 1}, 4, {"a": 4}),
        ({"num_cpus": 4}, 40, {"a": 20, "c": 20}),
        ({"resources": {"licence": 1}}, 4, {}),
    ],
)
def test_shares_are_as_even_as_there_is_room_for(options, workers, expected):
    assert share_out(FREE, Demand.of(options), workers) == expected


def test_only_suitable_nodes_count_towards_the_default():
    assert [usable_cpus(FREE, Demand.of(own)) for own in ({}, {"num_gpus": 1})] == [18, 8]


def test_a_shortage_is_named():
    assert shortage(FREE, Demand.of({}), 99) == "99 workers need 99 CPU, and 18 are free"
    assert "needs 2 GPU, and no node has more than 1" in shortage(
        FREE, Demand.of({"num_gpus": 2}), 1
    )
