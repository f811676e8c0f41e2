"""`stepwell.evaluate` with a list of episodes: chunks, success, failures and resuming."""

import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from stepwell import Episode, Evaluation, evaluate
from tests.support.compare import assert_identical
from tests.support.envs import Counter, SimulatorError, break_down, log_to, noop, wait_for, when
from tests.support.faults import kill, leave, once, segfault, sleep_for_ever
from tests.support.robots import Reach, episodes_of, plain_loop, steer
from tests.support.scripts import ROOT, environment
from tests.support.talk import AsyncTalk

TWO = {"workers": 2, "restart_delay": 0}
EPISODES = episodes_of(14)

ways = pytest.mark.parametrize(
    "way",
    [{}, {"chunked": True}, {"policy_in": "workers"}, {"chunked": True, "policy_in": "workers"}],
    ids=lambda way: "+".join(way) or "steps",
)


def policy_for(way):
    return partial(steer, steps=4 if way.get("chunked") else None)


def fields(result):
    return result.returns, result.lengths, result.success, result.final_infos


@ways
@pytest.mark.parametrize("num_envs", [1, 5, 30])
def test_results_are_a_plain_loops_and_each_episode_runs_once(way, num_envs, transport, tmp_path):
    make = partial(Reach, on_reset=log_to(tmp_path / "log", lambda env: env.task))
    result = evaluate(policy_for(way), make, EPISODES, num_envs=num_envs, **way, **transport)
    assert_identical(fields(result), plain_loop(policy_for(way), Reach, EPISODES))
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(len(EPISODES)))
    assert result.seeds.tolist() == [episode.seed for episode in EPISODES]
    assert 0 < result.success.sum() < len(EPISODES)
    last_only = [info["task"]["is_success"] for info in result.final_infos]
    assert sum(last_only) < result.success.sum()


@ways
def test_a_long_episode_keeps_no_other_worker_waiting(way, tmp_path):
    """The first episode can't end until the last has begun."""
    hooks = {
        "on_step": when(wait_for(tmp_path / "go"), task=0),
        "on_reset": when(lambda env: (tmp_path / "go").touch(), task=len(EPISODES) - 1),
    }
    options = {"num_envs": 2, "lock_step": False, **way, **TWO}
    result = evaluate(policy_for(way), partial(Reach, **hooks), EPISODES, **options)
    assert result.lengths.all()


def test_a_chunk_is_one_request(monkeypatch):
    from stepwell._pool.worker_group import WorkerGroup

    sent, submit = [], WorkerGroup.submit
    monkeypatch.setattr(WorkerGroup, "submit", lambda *it: sent.extend(it[1]) or submit(*it))
    chunks = lambda obs, ids, starts: np.zeros((len(ids), 4), int)  # noqa: E731
    result = evaluate(chunks, partial(Counter, length=10), [Episode(0)], chunked=True, **TWO)
    assert result.lengths.tolist() == [10]
    assert [type(it.command).__name__ for it in sent].count("Run") == 3


@pytest.mark.parametrize("policy_in", ["caller", "workers"])
def test_a_recurrent_policy_keeps_its_state_wherever_it_runs(policy_in):
    memory = np.full(4, -1)

    def recurrent(obs, env_ids, episode_start):
        memory[env_ids] = np.where(episode_start, 0, memory[env_ids] + 1)
        assert memory[env_ids].tolist() == obs[:, 2].tolist()
        return noop(len(env_ids))

    make = partial(Counter, on_reset=lambda env: setattr(env, "length", 1 + env.seeds[-1] % 7))
    episodes = list(map(Episode, range(20)))
    result = evaluate(recurrent, make, episodes, num_envs=4, policy_in=policy_in, **TWO)
    assert result.lengths.tolist() == [1 + seed % 7 for seed in range(20)]


def test_a_seeded_policy_repeats_with_a_number_of_episodes_as_with_a_list():
    rng = np.random.default_rng(0)
    random = lambda obs, ids, starts: rng.integers(2, size=len(ids))  # noqa: E731
    result = evaluate(random, partial(gym.make, "CartPole-v1"), 9, num_envs=4, seed=1, **TWO)
    assert result.lengths.tolist() == [16, 13, 11, 23, 9, 11, 14, 31, 24]
    assert result.success is result.success_rate is None
    rng, listed = np.random.default_rng(0), list(map(Episode, result.seeds))
    again = evaluate(random, partial(gym.make, "CartPole-v1"), listed, num_envs=4, **TWO)
    assert again.lengths.tolist() == result.lengths.tolist()


def test_chunks_may_be_nested_or_text():
    space = spaces.Dict(arm=spaces.Box(-1, 1, (2,)), grip=spaces.Discrete(2))
    make = partial(Counter, action_space=space, inform=lambda env: {"all": list(env.actions)})

    def nested(obs, env_ids, episode_start):
        return {"arm": np.ones((len(obs), 2, 2), np.float32), "grip": [[0, 1]] * len(obs)}

    (info,) = evaluate(nested, make, [Episode(0)], chunked=True, **TWO).final_infos
    assert [action["grip"] for action in info["all"]] == [0, 1, 0]
    words = lambda obs, ids, starts: [["one", "two", "three"]] * len(ids)  # noqa: E731
    (info,) = evaluate(words, AsyncTalk, [Episode(0)], chunked=True, **TWO).final_infos
    assert info["said"] == {"text": "two", "turns": [2]}


@pytest.mark.parametrize(
    ("info", "expected"),
    [
        ({"success": 1.0}, True),
        ({"is_success": np.array([False])}, False),
        ({"a": {"b": {"success": np.True_}}}, True),
        ({"success": False, "grasp": {"success": True}}, False),
        ({"success": "no"}, None),
        ({"success": None, "task": {"is_success": True}}, True),
    ],
)
@ways
def test_success_is_read_from_the_outermost_dict_that_has_it(way, info, expected):
    def policy(obs, env_ids, episode_start):
        return np.zeros((len(obs), 2) if way.get("chunked") else len(obs), int)

    make = partial(Counter, inform=lambda env: info if env.t == 2 else {})
    result = evaluate(policy, make, [Episode(0)], workers=0, **way)
    assert result.success_rate == expected


def test_the_summary_has_wilsons_interval():
    ones, success = np.ones(20), np.arange(20) < 17
    result = Evaluation(ones * 2.5, ones.astype(int), ones, ones.astype(int), [], success)
    assert result.success_interval == pytest.approx((0.6396, 0.9476), abs=1e-4)
    assert str(result) == (
        "20 episodes: success 85.0% (95% interval 64.0% to 94.8%), mean return 2.5, mean length 1"
    )


@ways
@pytest.mark.parametrize("on_failure", ["restart", "replay"])
@pytest.mark.parametrize("fault", [break_down, kill])
def test_a_failure_costs_only_a_rerun_of_its_workers_episodes(way, on_failure, fault, tmp_path):
    hooks = {
        "on_step": when(once(tmp_path / "done", fault), task=5, t=2),
        "on_reset": log_to(tmp_path / "log", lambda env: env.task),
    }
    options = {"num_envs": 4, "on_failure": on_failure, "lock_step": fault is kill, **way, **TWO}
    result = evaluate(policy_for(way), partial(Reach, **hooks), EPISODES, **options)
    assert_identical(fields(result), plain_loop(policy_for(way), Reach, EPISODES))
    reruns = len((tmp_path / "log").read_text().split()) - len(EPISODES)
    assert 1 <= reruns <= (2 if fault is kill else 1)


@ways
@pytest.mark.parametrize(
    ("hook", "fault", "options", "cause"),
    [
        ("on_step", break_down, {}, "the gearbox seized"),
        ("on_step", segfault, {}, "SIGSEGV"),
        ("on_step", sleep_for_ever, {"step_timeout": 0.3, "max_restarts": 1}, "outlasted"),
        ("on_step", leave, {"threads": True}, "exited with status 43"),
        ("on_reset", break_down, {}, "the gearbox seized"),
        ("on_reset", kill, {}, "SIGKILL"),
    ],
    ids=["raises", "crashes", "hangs", "exits on a thread", "reset raises", "reset is killed"],
)
def test_an_episode_that_always_fails_is_reported(way, hook, fault, options, cause, caplog):
    make = partial(Reach, **{hook: when(fault, task=3)})
    options = {"on_failure": "restart", **options}
    result = evaluate(policy_for(way), make, EPISODES, num_envs=4, **options, **way, **TWO)
    returns, lengths, success, infos = plain_loop(policy_for(way), Reach, EPISODES)
    returns[3], lengths[3], success[3], infos[3] = np.nan, 0, False, {}
    assert_identical(fields(result), (returns, lengths, success, infos))
    assert list(result.errors) == [3]
    assert cause in result.errors[3]
    assert result.success_rate == success.sum() / len(EPISODES)
    assert "1 FAILED" in str(result)
    assert "1 of 14 episodes could not be finished" in caplog.text


def test_an_episode_that_always_fails_late_is_not_run_for_ever():
    make = partial(Counter, length=200, on_step=when(break_down, t=150))
    idle = lambda obs, ids, starts: noop(len(ids))  # noqa: E731
    for episodes in ([Episode(0)], 1):
        assert list(evaluate(idle, make, episodes, workers=0, on_failure="restart").errors) == [0]


@ways
def test_errors_that_are_no_episodes_are_raised(way):
    with pytest.raises(ZeroDivisionError):
        evaluate(lambda *arguments: 1 / 0, Reach, EPISODES, **way, **TWO)
    with pytest.raises(ValueError, match="shape"):
        evaluate(lambda obs, *rest: np.zeros((len(obs), 7)), Reach, EPISODES, **way, **TWO)
    make = partial(Reach, on_step=break_down)
    with pytest.raises(SimulatorError):
        evaluate(policy_for(way), make, EPISODES, **way, **TWO)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Episode(-1), "seed must be"),
        (lambda: Episode(0, "easy"), "options must be"),
        (lambda: evaluate(steer, Reach, [1, 2]), r"episodes\[0\] must be a stepwell.Episode"),
        (lambda: evaluate(steer, "Reach-v0", EPISODES), r"gymnasium.make\('Reach-v0'\)"),
        (lambda: evaluate(object(), Reach, EPISODES), "policy must be a function"),
        (lambda: evaluate(lambda obs, *_: (obs, None), Reach, EPISODES, workers=0), "item 0"),
        (lambda: evaluate(steer, Reach, []), "episodes is empty"),
        (lambda: evaluate(steer, Reach, EPISODES, seed=3), "have their own"),
        (lambda: evaluate(steer, Reach, EPISODES, policy_in="gpu"), "policy_in must be"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def resumed(path, episodes=EPISODES, **options):
    """Returns the results, and the tasks that had to be run."""
    tasks = []
    make = partial(Reach, on_reset=lambda env: tasks.append(env.task))
    return evaluate(
        steer, make, episodes, results=path, results_id="steer", workers=0, **options
    ), sorted(tasks)


def test_a_file_that_is_cut_anywhere_resumes_with_each_episode_once(tmp_path):
    path, few = tmp_path / "new folder" / "results.jsonl", EPISODES[:3]
    whole, _ = resumed(path, few)
    assert whole.returns.tolist() == plain_loop(steer, Reach, few)[0].tolist()
    data = path.read_bytes()
    ends = [at + 1 for at, byte in enumerate(data) if byte == ord("\n")]
    for length in {*range(0, len(data), 37), *[end + step for end in ends for step in (-2, -1, 0)]}:
        path.write_bytes(data[:length])
        result, tasks = resumed(path, few)
        assert_identical(fields(result), fields(whole))
        assert len(tasks) == sum(end - 1 > length for end in ends)
        indices = [json.loads(line)["index"] for line in path.read_text().splitlines()]
        assert sorted(indices) == [0, 1, 2]


def test_an_evaluation_that_is_killed_again_and_again_gives_the_same_results(tmp_path):
    program = """
import stepwell, time
from tests.support.robots import Reach, episodes_of, steer
make = lambda: Reach(on_step=lambda env: time.sleep(0.002))
stepwell.evaluate(steer, make, episodes_of(60), results="out", results_id="steer", workers=2)
"""
    path = tmp_path / "out"
    for lines in (5, 20, 35):
        with subprocess.Popen(
            [sys.executable, "-c", program], cwd=tmp_path, env=environment()
        ) as run:
            while run.poll() is None and not (
                path.exists() and path.read_text().count("\n") > lines
            ):
                time.sleep(0.001)
            run.kill()
    result, tasks = resumed(path, episodes_of(60))
    assert result.returns.tolist() == plain_loop(steer, Reach, episodes_of(60))[0].tolist()
    assert len(tasks) < 25
    assert path.read_text().count("\n") == 60


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"episodes": EPISODES[::-1]}, "another list of episodes"),
        ({"episodes": [*EPISODES[:-1], Episode(EPISODES[-1].seed, {"task": 0})]}, "another list"),
        ({"discount": 0.5}, "discount=1.0"),
        ({"text": b"my notes"}, "line 1 is no result"),
        ({"text": b'{"index": 0}\n'}, "line 1 is no result"),
        ({"text": b"\xff\xd8 an image\n"}, "line 1 is no result"),
        ({"text": b'{"stepwell": 3}\n'}, "a later version"),
    ],
)
def test_a_file_of_something_else_is_refused_and_left_as_it_is(change, message, tmp_path):
    path, change = tmp_path / "out", dict(change)
    resumed(path)
    path.write_bytes(before := change.pop("text", path.read_bytes()[:-20]))
    with pytest.raises(ValueError, match=message):
        resumed(path, **change)
    assert path.read_bytes() == before


def test_a_file_that_an_editor_has_saved_still_resumes(tmp_path):
    path = tmp_path / "out"
    whole, _ = resumed(path)
    lines = [line for line in path.read_text().splitlines() if json.loads(line)["index"] != 4]
    path.write_bytes("\r\n\r\n".join(lines + lines[:1]).encode("utf-8-sig"))
    result, tasks = resumed(path)
    assert tasks == [4]
    assert "(13 of them from an earlier run's file)" in str(result)
    assert_identical(fields(result), fields(whole))
    assert resumed(path)[1] == []


class Scene:
    def __init__(self, file):
        self.file = Path(file)


def test_objects_in_options_are_told_apart_by_what_they_hold(tmp_path):
    def episodes(file):
        return [Episode(np.int64(1), {"task": 0, "scene": Scene(file), "tags": {"a", "b"}})]

    resumed(tmp_path / "out", episodes("kitchen"))
    assert resumed(tmp_path / "out", episodes("kitchen"))[1] == []
    with pytest.raises(ValueError, match="another list"):
        resumed(tmp_path / "out", episodes("garage"))


def test_text_stays_text_and_infos_come_back_whole(tmp_path):
    info = {
        "said": '"}\n{"index": 1, 说\u2028\ud800 [bold]',
        "$array": {"$float": "nan"},
        "by id": {(1, "a"): np.array([[np.inf, 0.1]], np.float32), 2: (None, float("nan"))},
    }
    make, path = partial(Counter, inform=lambda env: info), tmp_path / "out"
    for _ in range(2):
        idle = lambda obs, ids, starts: noop(len(ids))  # noqa: E731
        result = evaluate(idle, make, [Episode(0, {"text": info["said"]})], results=path, workers=0)
        assert_identical(result.final_infos, [info])
    (line,) = path.read_text().splitlines()
    assert json.loads(line, parse_constant=pytest.fail)["options"] == {"text": info["said"]}


def test_a_failed_episode_stays_failed_in_the_file(tmp_path):
    make = partial(Reach, on_step=when(break_down, task=1))
    options = {"workers": 0, "on_failure": "restart", "restart_delay": 0}
    evaluate(steer, make, EPISODES, results=tmp_path / "out", results_id="steer", **options)
    result, tasks = resumed(tmp_path / "out")
    assert (tasks, result.errors) == ([], {1: "SimulatorError: the gearbox seized"})


@pytest.mark.parametrize("version", [1, 2])
def test_a_file_of_each_format_opens(version, tmp_path):
    stored = (ROOT / f"tests/support/data/results-{version}.jsonl").read_bytes()
    (tmp_path / "out").write_bytes(stored)
    result, tasks = resumed(tmp_path / "out", EPISODES[:3])
    assert tasks == []
    assert result.lengths.tolist() == plain_loop(steer, Reach, EPISODES[:3])[1].tolist()
