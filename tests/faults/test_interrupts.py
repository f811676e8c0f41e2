"""Wherever an interrupt arrives, a call takes effect on all environments or on none."""

import signal
from contextlib import suppress
from functools import partial

import pytest

from benchmarks.interrupts import CALLS, NUM_ENVS, WatchedPool, soak
from tests.support.signals import NewPlaces, handling, raising


class PreemptedError(Exception):
    """What a user's handler might raise."""


@pytest.mark.timeout(120, method="thread")  # The soak needs SIGALRM for itself.
@pytest.mark.parametrize("journal", [True, False])
def test_random_interrupts_leave_a_whole_state_that_restores(journal):
    counts, faults = soak(200, journal=journal)
    assert faults == []
    assert {"array step", "list step", "broadcast"} <= {name for name, _ in counts}


@pytest.mark.parametrize(
    ("name", "error", "journal"),
    [
        *[(name, KeyboardInterrupt, True) for name in CALLS],
        *[(name, KeyboardInterrupt, False) for name in ("array step", "list step", "reset")],
        ("list step", PreemptedError, True),
    ],
)
def test_an_interrupt_at_each_place_in_a_call_leaves_a_whole_state(name, error, journal):
    places, outcomes = NewPlaces(signal.SIGUSR1), set()
    with WatchedPool(journal) as watched, handling(signal.SIGUSR1, raising(error)):
        handler = signal.getsignal(signal.SIGUSR1)
        while True:
            with suppress(error):
                places.run(partial(watched.call, name))
                assert not places.latest, f"the interrupt was lost: {places.latest}"
                break
            try:
                assert signal.getsignal(signal.SIGUSR1) is handler
                outcomes.add(watched.check())
            except Exception as fault:
                fault.add_note(f"The interrupt came in a {places.latest}")
                raise
    assert outcomes == {False, True}


@pytest.mark.parametrize("name", ["array step", "list step", "reset", "broadcast"])
def test_a_handler_may_save_at_each_place_in_a_call(name, tmp_path):
    places, path = NewPlaces(signal.SIGUSR1), tmp_path / "run"
    with WatchedPool() as watched:
        pool, seen = watched.pool, []

        def look(number, frame):
            pool.save(path)
            seen.append({*zip(pool.get_attr("moves"), pool.get_attr("level"), strict=True)})

        with handling(signal.SIGUSR1, look):
            while places.run(partial(watched.call, name)) or places.latest:
                assert len(seen) == len(places.visited), places.latest
                assert len(seen[-1]) == 1, places.latest
                assert not watched.check(), places.latest


@pytest.mark.parametrize(
    ("harm", "fault"),
    [
        (lambda pool: pool.step([0], [1]), "only some"),
        (lambda pool: pool.set_attr("level", 7, env_ids=[0, 1]), "only some"),
        (lambda pool: pool.step([0] * NUM_ENVS), "lost or repeated"),
        (lambda pool: pool.map(lambda env: env.obs.fill(9)), "stale"),
        (lambda pool: pool.map(lambda env: setattr(env, "length", 1)), "goes on with other"),
    ],
)
def test_the_check_notices_a_state_that_is_not_whole(harm, fault):
    with WatchedPool() as watched:
        harm(watched.pool)
        with pytest.raises(AssertionError, match=fault):
            watched.check()
