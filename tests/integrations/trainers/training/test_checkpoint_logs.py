"""The log files of a run with a checkpoint stay whole, with each job in a process of its own."""

import json
import subprocess
import sys

import pytest

from tests.support.jobs import episodes_in
from tests.support.scripts import environment

JOB = """
import json, os, signal, subprocess, sys
from functools import partial
import gymnasium
from stable_baselines3.common import env_util, logger, vec_env
import stepwell.sb3
from tests.support.jobs import terminate_all

ours = stepwell.sb3.SubprocVecEnv
KINDS = {
    "dummy": vec_env.DummyVecEnv,
    "stock": partial(vec_env.SubprocVecEnv, start_method="fork"),
    "stock, fresh": vec_env.SubprocVecEnv,
    "ours": partial(ours, workers=1),
    "replay": partial(ours, workers=1, on_failure="replay"),
    "prefetch": partial(ours, workers=1, prefetch=1),
}

def second_job():
    job = subprocess.run([*sys.orig_argv[:2], "dummy", "{}"], capture_output=True, text=True)
    assert "another job is training" in job.stderr, job.stderr

ACTS = {
    "second job": second_job,
    "kill the worker": lambda: os.kill(envs.pool.map(lambda _: os.getpid())[0], signal.SIGKILL),
    "new column": lambda: model.logger.record("late", 1),
    "terminate": lambda: terminate_all(os.getpid()),
    "crash": lambda: 1 / 0,
}

def act(local, _):
    for row, info in enumerate(local["infos"]):
        if "episode" in info:
            print(model.num_timesteps, row, info["episode"]["r"], info["episode"]["l"], flush=True)
    if name := plan.get(str(model.num_timesteps)):
        ACTS[name]()
    return True

if __name__ == "__main__":
    plan = json.loads(sys.argv[2])
    envs = env_util.make_vec_env(
        "CartPole-v1", 2, 0, 0, "each", gymnasium.wrappers.NormalizeObservation,
        vec_env_cls=KINDS[sys.argv[1]],
    )
    model = stepwell.sb3.PPO("MlpPolicy", vec_env.VecMonitor(envs, "all"), n_steps=50, seed=0)
    model.set_logger(logger.configure(".", ["csv", "json", "log"]))
    model.learn(600, act, checkpoint="run")
    with open("counts.json", "w") as file:
        json.dump([round(it.count) for it in envs.get_attr("obs_rms")], file)
    envs.close()
"""


def job(folder, kind, plan, status=0):
    """Returns the step, environment, return and length of each episode that the job has ended."""
    (folder / "job.py").write_text(JOB)
    command = sys.executable, "job.py", kind, json.dumps(plan)
    variables = environment({"OMP_NUM_THREADS": "1"})
    result = subprocess.run(
        command, cwd=folder, env=variables, capture_output=True, text=True, timeout=200
    )
    assert result.returncode == status, result.stderr
    return [line.split() for line in result.stdout.splitlines() if line[0].isdigit()]


def assert_whole(folder, episodes):
    assert len(episodes) > 10
    assert episodes_in(folder / "each") == [
        [it[2:] for it in episodes if it[1] == row] for row in "01"
    ]
    assert episodes_in(folder) == [[it[2:] for it in episodes]]
    for path in (folder / "each").iterdir():
        start, names, *_ = path.read_text().splitlines()
        assert ("t_start" in json.loads(start.removeprefix("#")), names) == (True, "r,l,t")
    iterations = [1, 2, 3, 4, 5, 6]
    header, *rows = [it.split(",") for it in (folder / "progress.csv").read_text().splitlines()]
    assert [int(it[header.index("time/iterations")]) for it in rows] == iterations
    lines = (folder / "progress.json").read_text().splitlines()
    assert [json.loads(it)["time/iterations"] for it in lines] == iterations
    assert (folder / "log.txt").read_text().count("iterations") == 6


@pytest.mark.parametrize(
    ("kind", "plan"),
    [
        ("dummy", {250: "second job", 252: "new column", 600: "second job"}),
        ("stock", {250: "second job", 600: "second job"}),
        ("ours", {250: "second job"}),
        ("prefetch", {250: "second job"}),
        ("replay", {150: "second job", 152: "kill the worker", 600: "second job"}),
    ],
    ids=lambda it: it if type(it) is str else "",
)
def test_a_second_job_leaves_the_files_of_the_first_whole(kind, plan, tmp_path):
    assert_whole(tmp_path, job(tmp_path, kind, plan))


def test_a_resumed_job_mends_its_files_too(tmp_path):
    episodes = job(tmp_path, "dummy", {150: "terminate"}, 143)
    assert_whole(tmp_path, episodes + job(tmp_path, "dummy", {202: "second job"}))


@pytest.mark.parametrize("kind", ["stock", "stock, fresh"])
def test_files_and_normalisers_go_on_in_the_processes_of_sb3(kind, tmp_path):
    episodes = job(tmp_path, kind, {150: "terminate"}, 143)
    assert json.loads((tmp_path / "run/checkpoint/manifest.json").read_text())["steps"] == 200
    assert job(tmp_path, kind, {390: "crash"}, 1)
    episodes += job(tmp_path, kind, {})
    assert_whole(tmp_path, episodes)
    resets = [2 + sum(it[1] == row for it in episodes) for row in "01"]
    assert json.loads((tmp_path / "counts.json").read_text()) == [300 + it for it in resets]
