"""The futures of `send` and its kin, and what waits for them."""

import sys
import threading

import numpy as np
import pytest
from gymnasium.error import ClosedEnvironmentError, NoAsyncCallError, ResetNeeded

from stepwell import Pool
from stepwell.adapting import InProcess
from tests.support.envs import SimulatorError, T, break_down, counters, noop, wait_for, when

pytestmark = pytest.mark.timeout(60)


def test_a_future_and_recv_share_what_is_in_flight(transport):
    with Pool(counters(), **transport) as pool:
        assert pool.send_reset().result().env_ids.tolist() == [0, 1, 2, 3]
        first, second, third = [pool.send(noop(len(ids)), ids) for ids in ([3, 0], [1], [2])]
        assert first.result().env_ids.tolist() == [3, 0]
        assert first.result() is first.result()
        assert pool.in_flight == (1, 2)
        pool.discard([2])
        assert pool.recv().env_ids.tolist() == [1]
        for taken in (second, third):
            with pytest.raises(NoAsyncCallError, match="has taken"):
                taken.result()


@pytest.mark.parametrize("kind", ["step", "rollout"])
def test_wait_returns_those_that_are_done(kind, tmp_path):
    with Pool(counters(on_step=when(wait_for(tmp_path / "go"), index=0)), workers=2) as pool:
        pool.reset()
        if kind == "step":
            slow = pool.send(noop(2), [0, 1])
        else:
            slow = pool.send_collect(lambda obs, ids, starts: noop(2), 2, env_ids=[0, 1])
        fast = pool.send_call("t", env_ids=[2])
        assert pool.wait([slow, fast], 1) == [fast]
        assert pool.wait([slow, fast], timeout=0.01) == [fast]
        assert not slow.done()
        with pytest.raises(TimeoutError):
            slow.result(0)
        (tmp_path / "go").touch()
        while not slow.done():
            pass
        assert fast.result() == (0,)
        assert pool.wait([slow, fast]) == [slow, fast]
        assert slow.result(0).env_ids.tolist() == [0, 1]


def test_a_failure_ends_a_wait_and_stays_with_its_future(tmp_path):
    def on_step(env):
        when(wait_for(tmp_path / "go"), index=0)(env)
        when(break_down, index=3)(env)

    with Pool(counters(on_step=on_step), workers=2) as pool:
        pool.reset()
        slow, failing = pool.send(noop(2), [0, 1]), pool.send(noop(1), [3])
        assert pool.wait([slow, failing]) == [failing]
        for _ in range(2):
            with pytest.raises(SimulatorError) as caught:
                failing.result()
        assert pool.in_flight == (0, 1)
        assert list(pool.needs_reset) == [3]
        status = pool.status(3)
        assert (status.caused, status.interruptions, status.given_up) == (1, 1, caught.value)
        assert "SimulatorError" in status.cause
        assert pool.status(2).error is None
        (tmp_path / "go").touch()


def test_another_thread_can_end_a_wait(tmp_path):
    with Pool(counters(on_step=wait_for(tmp_path / "go")), workers=2) as pool:
        pool.reset()
        future = pool.send(noop())
        pool.wake()
        assert pool.wait([future]) == []
        timer = threading.Timer(0.05, pool.wake)
        timer.start()
        assert pool.wait([future]) == []
        timer.join()
        (tmp_path / "go").touch()
        assert pool.wait([future]) == [future]


def test_mistakes_in_waiting():
    with Pool(counters(), workers=0) as pool, Pool(counters(), workers=0) as other:
        future = pool.send_reset()
        with pytest.raises(ValueError, match="more than the 1 futures"):
            pool.wait([future], 2)
        with pytest.raises(ValueError, match="this pool's"):
            other.wait([future])
        with pytest.raises(ValueError, match="no environment -1"):
            pool.status(-1)
    assert future.done()
    with pytest.raises(ClosedEnvironmentError):
        future.result()


def test_what_is_sent_together_keeps_its_order(transport):
    with Pool(counters(), **transport) as pool:
        pool.reset()
        with pool.together():
            before = pool.send_call("t", env_ids=[0])
            pool.step(noop(1), [0])
            assert pool.send(noop(1), [0]).result().obs[0, T] == 2
            last = [pool.send(noop(1), [env_id]) for env_id in range(4)]
        assert before.result() == (0,)
        assert [it.result().obs[0, T] for it in last] == [3, 1, 1, 1]


def test_a_rebuild_can_be_sent(transport):
    with Pool(counters(), **transport) as pool:
        pool.reset()
        future = pool.send_rebuild([1])
        assert dict(pool.needs_reset) == {1: ""}
        assert future.result() is None


@pytest.mark.parametrize("way", ["chunks", "policy"])
def test_a_play_stops_at_the_end_of_an_episode(way, transport):
    options = {"autoreset_mode": "Disabled", "record_episodes": True, "journal": True}
    source = np.zeros((1, 50), int) if way == "chunks" else lambda obs, ids, starts: noop(1)
    with Pool(counters(1, length=3), **options, **transport) as pool:
        with pytest.raises(ResetNeeded):
            pool.send_play(source, chunked=way == "chunks")
        pool.reset()
        (future,) = pool.send_play(source, chunked=way == "chunks").values()
        with pytest.raises(ValueError, match="send_play"):
            pool.recv()
        (progress,) = future.result()
        assert progress.last_info["episode"]["l"] == 3
        with pytest.raises(ValueError, match="journal lacks"):
            pool.snapshot(0)


@pytest.mark.parametrize("way", ["chunks", "policy"])
def test_a_play_gives_each_environment_its_own_actions_in_any_order(way):
    def policy(obs, env_ids, episode_start):
        env_ids += 1  # Each call has an array of its own.
        return env_ids - 1

    source = np.array([[1, 1], [0, 0]]) if way == "chunks" else policy
    with Pool(counters(2, length=2), workers=1, autoreset_mode="Disabled") as pool:
        pool.reset()
        (future,) = pool.send_play(source, [1, 0], chunked=way == "chunks").values()
        assert [it.env_id for it in future.result()] == [1, 0]
        assert pool.get_attr("actions") == ([0, 0], [1, 1])


def test_a_policy_plays_on_in_an_episode_that_steps_began(transport):
    with Pool(counters(1, length=4), autoreset_mode="Disabled", **transport) as pool:
        pool.reset()
        pool.step([3])
        (future,) = pool.send_play(lambda obs, ids, starts: noop(1)).values()
        assert [it.last_info for it in future.result()] == [{}]
        assert pool.get_attr("actions") == ([3, 0, 0, 0],)


def test_plays_that_are_refused():
    with Pool(counters(), workers=0) as pool, pytest.raises(ValueError, match="Disabled"):
        pool.send_play(noop())
    with Pool(counters(), workers=0, autoreset_mode="Disabled", on_failure="replay") as pool:
        pool.reset()
        with pytest.raises(ValueError, match="replay"):
            pool.send_play(np.zeros((4, 2), int), chunked=True)
    with Pool(counters(length=2), workers=0, autoreset_mode="Disabled") as pool:
        pool.reset()
        pool.send_play(lambda obs, ids, starts: noop(1), [0])
        with pytest.raises(ValueError, match="first policy"):
            pool.send_play(lambda obs, ids, starts: noop(1), [1])


def test_a_lenient_pool_takes_a_call_after_a_step_in_flight(transport):
    with Pool(counters(), lenient=True, **transport) as pool:
        pool.reset()
        pool.send(noop())
        assert pool.get_attr("t") == (1, 1, 1, 1)
    with pytest.raises(OSError, match="closed"):
        pool.reset()


def test_in_process_passes_values_by_reference():
    with Pool(counters(1), workers=0) as pool:
        InProcess(pool)
        pool.set_attr("wind", value := {"speed": 1})
        assert pool.get_attr("wind")[0] is value
    with pytest.raises(ValueError, match="workers"):
        InProcess(Pool(counters(1), workers=1))


@pytest.mark.parametrize("one_by_one", [False, True])
def test_the_work_of_recv_does_not_grow_with_what_is_in_flight(one_by_one):
    def lines_run(count):
        lines = []

        def trace(frame, event, argument):
            lines.append(event)
            return trace

        with Pool(counters(count), workers=0) as pool:
            for env_ids in [[it] for it in range(count)] if one_by_one else [None]:
                pool.send_reset(env_ids)
            pool.recv(1, 1)
            before = sys.gettrace()
            sys.settrace(trace)
            try:
                for _ in range(10):
                    pool.recv(1, 1)
            finally:
                sys.settrace(before)
        return len(lines)

    assert lines_run(200) < 1.1 * lines_run(20)
