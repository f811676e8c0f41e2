"""Arguments that are easy to mishandle: iterators, empty dicts, and work that was discarded."""

import pytest

from stepwell import Pool
from tests.support.compare import assert_identical
from tests.support.envs import EPISODE, SimulatorError, T, break_down, counters, noop, when


def sent(pool, ids):
    pool.send(noop(2), ids())
    return pool.in_flight, pool.recv(env_ids=ids()).obs


def discarded(pool, ids):
    pool.send(noop())
    pool.discard(ids())
    return pool.in_flight, pool.recv().obs


def rebuilt(pool, ids):
    pool.rebuild(ids())
    return pool.reset().obs


USES = {
    "reset": lambda pool, ids: pool.reset(ids(), seed=[5, 6]).obs,
    "step": lambda pool, ids: pool.step([1, 2], ids()).obs,
    "send and recv": sent,
    "send_reset": lambda pool, ids: (pool.send_reset(ids()), pool.recv().obs)[1],
    "discard": discarded,
    "rebuild": rebuilt,
    "observe": lambda pool, ids: pool.observe(ids()),
    "ended": lambda pool, ids: pool.ended(ids()),
    "call": lambda pool, ids: pool.call("index", env_ids=ids()),
    "send_call": lambda pool, ids: pool.send_call("index", env_ids=ids()).result(),
    "broadcast": lambda pool, ids: pool.broadcast("render", env_ids=ids()),
    "map": lambda pool, ids: pool.map(lambda env: env.index, env_ids=ids()),
    "get_attr": lambda pool, ids: pool.get_attr("index", env_ids=ids()),
    "set_attr": lambda pool, ids: pool.set_attr("goal", [7, 8], env_ids=ids()),
    "set_reset_options": lambda pool, ids: pool.set_reset_options({"a": 1}, env_ids=ids()),
    "render": lambda pool, ids: pool.render(ids()),
}


def history(env):
    return env.goal, env.renders, env.actions, env.seeds, env.options


@pytest.mark.parametrize("name", USES)
def test_an_iterator_of_ids_does_what_a_list_does(name, transport):
    def run(ids):
        with Pool(counters(), **transport) as pool:
            pool.reset(seed=0)
            return USES[name](pool, ids), pool.reset(seed=0).obs, pool.map(history)

    assert_identical(run(lambda: iter([3, 0])), run(lambda: [3, 0]))


def test_an_iterator_of_ids_resets_after_a_failure_with_others_in_flight(transport):
    with Pool(counters(on_step=when(break_down, index=0)), **transport) as pool:
        pool.reset()
        pool.send([0], [0])
        pool.send([0], [3])
        with pytest.raises(SimulatorError, match="gearbox"):
            pool.recv(env_ids=[0])
        assert pool.reset(iter([3, 0])).obs.tolist() == [[3, 1, 0], [0, 1, 0]]


@pytest.mark.needs(package="pettingzoo")
def test_an_iterator_of_ids_gives_the_agent_mask(transport):
    from tests.support.relay import relays

    with Pool(relays(), **transport) as pool:
        pool.reset(seed=0)
        assert_identical(pool.agent_mask(iter([1, 0])), pool.agent_mask([1, 0]))


@pytest.mark.parametrize("ids", [None, [3, 0]], ids=str)
@pytest.mark.parametrize("before", ["nothing", "a failure", "a rebuild"])
def test_a_reset_that_was_discarded_still_counts(before, ids, transport):
    with Pool(counters(on_step=when(break_down, goal=1)), **transport) as pool:
        if before != "nothing":
            pool.reset()
        if before == "a rebuild":
            pool.rebuild()
        elif before == "a failure":
            pool.set_attr("goal", 1)
            with pytest.raises(SimulatorError, match="gearbox"):
                pool.step(noop())
            pool.set_attr("goal", 0)
        pool.send_reset(ids)
        pool.discard()
        batch = pool.step(noop(len(ids or range(4))), ids)
        assert set(batch.obs[:, T]) == {1}
        assert set(batch.obs[:, EPISODE]) == {before == "a failure"}
        assert batch.valid.all()


@pytest.mark.parametrize("prefetch", [0, 1])
@pytest.mark.parametrize("default", [None, {"level": 2}], ids=str)
def test_empty_options_reach_the_environment_unless_there_are_reset_options(
    default, prefetch, transport
):
    empty = default or {}
    cases = [({}, (empty, empty)), (None, (default, default)), ([{}, None], (empty, default))]
    with Pool(counters(2), prefetch=prefetch, reset_options=default, **transport) as pool:
        pool.reset(seed=0)
        for given, expected in cases:
            pool.reset(options=given)
            assert pool.map(lambda env: env.options[-1]) == expected
        pool.set_reset_options({})
        pool.reset()
        assert pool.map(lambda env: env.options[-1]) == ({}, {})
