"""An environment's exception reaches the caller with its type, its index and its frames."""

import threading
import traceback
from types import SimpleNamespace

import pytest

from stepwell import Pool
from tests.support.envs import SimulatorError, break_down, counters, noop, when


def run_an_episode_and_more(env_fns, options):
    with Pool(env_fns, **options) as pool:
        pool.reset()
        for _ in range(4):
            pool.step(noop())


def assert_points_to_environment_2(error):
    assert str(error) == "the gearbox seized"
    assert error.env_id == 2
    assert any("environment 2" in note for note in error.__notes__)
    assert "break_down" in [frame.name for frame in traceback.extract_tb(error.__traceback__)]


@pytest.mark.parametrize(
    "hooks",
    [
        {"on_init": when(break_down, index=2)},
        {"on_reset": when(break_down, index=2, episode=0)},
        {"on_step": when(break_down, index=2, t=2)},
        {"on_reset": when(break_down, index=2, episode=1)},
    ],
    ids=["constructor", "reset", "step", "autoreset"],
)
def test_an_exception_keeps_its_type_and_says_where_it_came_from(hooks, transport):
    with pytest.raises(SimulatorError) as caught:
        run_an_episode_and_more(counters(**hooks), transport)
    assert_points_to_environment_2(caught.value)


def test_an_exception_in_a_call_says_where_it_came_from(transport):
    with Pool(counters(), **transport) as pool, pytest.raises(SimulatorError) as caught:
        pool.call("run", (when(break_down, index=2),))
    assert_points_to_environment_2(caught.value)


def test_a_reset_makes_the_pool_usable_after_an_exception(transport):
    with Pool(counters(on_step=when(break_down, index=0, episode=0)), **transport) as pool:
        pool.reset()
        with pytest.raises(SimulatorError):
            pool.step(noop())
        assert pool.reset().obs.tolist() == [[index, 1, 0] for index in range(4)]
        assert pool.step(noop()).obs.tolist() == [[index, 1, 1] for index in range(4)]


class HttpError(Exception):
    """Words its message from an attribute that can't be pickled, as aiohttp's errors do."""

    def __init__(self, url):
        self.request = SimpleNamespace(url=url, lock=threading.Lock())

    def __str__(self):
        return f"500 from {self.request.url}"


@pytest.mark.parametrize(("url", "cause"), [("/judge", "500 from /judge"), (None, "<no message>")])
def test_an_error_whose_message_can_not_be_rebuilt_is_survived(transport, url, cause):
    def fail(env):
        error = HttpError(url)
        if url is None:
            del error.request
        raise error

    env_fns = counters(1, on_step=fail)
    with Pool(env_fns, on_failure="restart", max_restarts=1, **transport) as pool:
        pool.reset()
        assert pool.step(noop(1)).info_list[0]["env_failure"] == f"HttpError: {cause}"
        pool.reset()
        with pytest.raises(HttpError) as caught:
            pool.step(noop(1))
    assert url is None or str(caught.value) == cause
