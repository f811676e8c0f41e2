"""Which evaluations may resume a file of results, and what such a file survives."""

import errno
import json
import os
import shutil
import sys
import threading
import weakref
from functools import partial

import numpy as np
import pytest

from stepwell import Episode, evaluate
from stepwell._adapters.evaluation.identity import digest_of
from tests.support.envs import Counter, noop
from tests.support.robots import Reach, episodes_of, plain_loop, steer
from tests.support.scripts import ROOT, run_python

EPISODES = episodes_of(4)
RETURNS = plain_loop(steer, Reach, EPISODES)[0].tolist()
GAIN = np.array([0.3, 0.3])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out"


def run(path, policy=steer, make_env=Reach, episodes=EPISODES, **options):
    return evaluate(policy, make_env, episodes, results=path, workers=0, **options)


def scaled(gain):
    return lambda obs, ids, starts: -gain * obs


def by_global(obs, env_ids, episode_start):
    return np.array([-GAIN * row for row in obs])


class Linear:
    def __init__(self, gain):
        self.gain, self.lock, self.calls = np.full(2, gain), threading.Lock(), 0
        self.noise = np.random.default_rng()

    def act(self, obs, env_ids, episode_start):
        self.calls += 1
        return -self.gain * obs


def with_goal(goal):
    return [Episode(0, {"task": 0, "goal": lambda: goal})]


@pytest.mark.parametrize(
    ("name", "make", "other"),
    [
        ("policy", lambda: scaled(0.3), scaled(0.4)),
        ("policy", lambda: lambda obs, *_: obs * 0, lambda obs, *_: obs + 0),
        ("policy", lambda: Linear(0.3).act, Linear(0.4).act),
        ("make_env", lambda: partial(Reach, on_step=id), partial(Reach, on_step=repr)),
        ("episodes", lambda: with_goal("left"), with_goal("right")),
    ],
    ids=["closure", "code", "weights", "environment", "closure in options"],
)
def test_only_the_same_evaluation_resumes(name, make, other, path):
    first = run(path, **{name: make()})
    before = path.read_bytes()
    with pytest.raises(ValueError, match="not known to be these"):
        run(path, **{name: other})
    assert run(path, **{name: make()}).resumed == len(first.returns)
    assert path.read_bytes() == before


def test_weights_at_the_top_of_a_module_count(path, monkeypatch):
    run(path, by_global)
    monkeypatch.setitem(globals(), "GAIN", GAIN * 2)
    with pytest.raises(ValueError, match="not known to be these"):
        run(path, by_global)


def test_code_in_no_module_and_the_command_line_count(path, monkeypatch):
    def policy(sign):
        return eval(f"lambda obs, *_: {sign}obs * float(sys.argv[1])", {"sys": sys})

    monkeypatch.setattr(sys, "argv", ["run.py", "0.3"])
    run(path, policy("-"))
    assert run(path, policy("-")).resumed == 4
    with pytest.raises(ValueError, match="not known to be these"):
        run(path, policy("+"))
    sys.argv[1] = "0.4"
    with pytest.raises(ValueError, match="not known to be these"):
        run(path, policy("-"))


def test_a_policy_stays_the_same_through_what_an_evaluation_does_to_it(path):
    policy = Linear(0.3)
    run(path, policy.act)
    assert run(path, policy.act).resumed == 4
    policy.gain += 0.1
    with pytest.raises(ValueError, match="not known to be these"):
        run(path, policy.act)


def test_a_policy_that_cannot_be_looked_into_resumes_by_the_id_in_the_error(path):
    gain = weakref.ref(GAIN)
    opaque = lambda obs, ids, starts: -gain() * obs  # noqa: E731
    run(path, opaque)
    stored = json.loads(path.read_text().splitlines()[0])["id"]
    with pytest.raises(ValueError, match=f"results_id='{stored}'"):
        run(path, opaque)
    assert run(path, opaque, results_id=stored).resumed == 4


def test_ids_stay_those_in_stored_files():
    values = [np.arange(3, dtype="<i8"), {"a": {1.5, "b"}}, partial(max, 1, key=None)]
    assert digest_of(values) == "f5d02c8cf4e40062"


def test_a_script_resumes_with_another_hash_seed_and_new_comments(tmp_path):
    script = """
import dataclasses, enum, functools, logging, sys, time
import gymnasium, numpy as np, stepwell, settings

class Side(enum.Enum):
    LEFT, RIGHT = 0, 1

@dataclasses.dataclass
class Agent:
    features: set
    log: object = logging.getLogger("agent")

    @property
    def column(self):
        return column_of(len(self.features))

    def __call__(self, obs, env_ids, episode_start):
        is_known = "pole" in {"pole", "cart", "speed"}
        return np.where(obs[:, self.column] > settings.LIMIT, Side.RIGHT.value, is_known - 1)

column_of = functools.cache(lambda count: count - 1)
settings.LIMIT = float(sys.argv[1])
make = lambda: gymnasium.make("CartPole-v1")
try:
    print(stepwell.evaluate(Agent({"x", "y", "z"}), make, 3, results="out", workers=0).resumed)
except ValueError:
    print("refused")
"""
    (tmp_path / "settings.py").write_text("import time\nSTARTED = time.time()")
    printed = []
    for number, limit in enumerate([0, 0, 0.1]):
        (tmp_path / "run.py").write_text("# A comment.\n" * number + script)
        variables = {"PYTHONHASHSEED": str(number)}
        printed += run_python("run.py", limit, cwd=tmp_path, variables=variables)
    assert printed == ["0", "3", "refused"]


def test_a_file_of_format_1_is_finished_and_then_belongs_to_that_policy(path):
    shutil.copy(ROOT / "tests/support/data/results-1.jsonl", path)
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:2]))
    result = run(path, episodes=EPISODES[:3])
    assert (result.resumed, result.returns.tolist()) == (2, RETURNS[:3])
    with pytest.raises(ValueError, match="not known to be these"):
        run(path, scaled(0.1), episodes=EPISODES[:3])


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        (lambda a, b, c, d: f"{a}\r{b}\r{c}\r", 3),
        (lambda a, b, c, d: f"{a}\r{b}\r{c}", 3),
        (lambda a, b, c, d: f"{a}\r{b}\r{c[:90]}", 2),
        (lambda a, b, c, d: f"{a}\n{b[:90]}\n", 1),
        (lambda a, b, c, d: f"\ufeff{a[:90]}\r\n{b[:5]}\r\n{c}\r\n", 1),
        (lambda a, b, c, d: f"{a}\n{b[:90]}{c}\n{a}\n", 2),
        (lambda a, b, c, d: f"{a}{b}\n{c[:5]}{d}", 3),
        (lambda a, b, c, d: f"{a}\n{b[:90]}\0\0\0{c}\n\0\0", 2),
    ],
)
def test_every_whole_record_counts_whatever_is_around_it(change, kept, path):
    run(path)
    path.write_bytes(change(*path.read_text().splitlines()).encode())
    for resumed in (kept, 4):
        result = run(path)
        assert (result.resumed, result.returns.tolist()) == (resumed, RETURNS)


@pytest.mark.parametrize("edit", [{"index": -1}, {"index": 9}, {"seed": 5}, {"length": "3"}])
def test_a_line_that_fits_no_episode_is_named(edit, path):
    run(path)
    lines = path.read_text().splitlines()
    path.write_text("\n".join([lines[0], json.dumps(json.loads(lines[1]) | edit)]))
    with pytest.raises(ValueError, match="line 2 is no result"):
        run(path)


@pytest.mark.parametrize("second", ["first", "second"])
def test_a_second_job_may_run_while_the_first_does(second, path):
    policies, results = {"first": steer, "second": scaled(0.1)}, {}

    def start_second_job(env):
        if not results:
            results[second] = run(path, policies[second], results_id=second)

    make = partial(Reach, on_step=start_second_job)
    results["first"] = run(path, steer, make, results_id="first")
    for name, result in results.items():
        again = run(path, policies[name], results_id=name)
        expected = plain_loop(policies[name], Reach, EPISODES)[0].tolist()
        assert (again.resumed, again.returns.tolist()) == (4, expected)
        assert result.returns.tolist() == expected


def test_sets_may_be_keys(path):
    pairs = {frozenset({"a", "b"}): 1, (frozenset({(1, 2)}), 3): 2}
    make, episodes = partial(Counter, inform=lambda env: {"by": pairs}), [Episode(0, {"by": pairs})]
    for resumed in (0, 1):
        result = run(path, lambda obs, ids, starts: noop(len(ids)), make, episodes)
        assert (result.resumed, result.final_infos) == (resumed, [{"by": pairs}])


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_an_error_that_names_the_file(path, tmp_path):
    def fill_the_disk(env):
        if env.task == 2:
            path.rename(tmp_path / "kept")
            path.symlink_to("/dev/full")

    with pytest.raises(OSError, match=path.name) as raised:
        run(path, steer, partial(Reach, on_reset=fill_the_disk), num_envs=1, results_id="same")
    assert (raised.value.errno, raised.value.filename) == (errno.ENOSPC, str(path))
    result = run(tmp_path / "kept", results_id="same")
    assert (result.resumed, result.returns.tolist()) == (2, RETURNS)


def test_a_generator_may_fill_one_dict_for_all_episodes():
    def episodes(options):
        for episode in EPISODES:
            options.update(episode.options)
            yield Episode(episode.seed, options)

    assert run(None, episodes=episodes({})).returns.tolist() == RETURNS
