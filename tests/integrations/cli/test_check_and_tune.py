"""`stepwell check` and `stepwell tune`, as a user runs them."""

import json
import subprocess
import sys

import gymnasium
import pytest
from typer.testing import CliRunner

import stepwell
from stepwell._tools import tune
from stepwell._tools.cli import app
from stepwell._tools.costs import Costs
from stepwell._tools.tune import Layout
from tests.support.scripts import environment


def run(*arguments):
    command = [sys.executable, "-m", "stepwell", *arguments]
    variables = environment({"COLUMNS": "200"})
    return subprocess.run(command, env=variables, capture_output=True, text=True)


FAULTS = {
    "Sound": {},
    "Awaits": {},
    "OutOfBounds": {"spaces": "failed: after 4 calls, obs[1] is 4.0, outside [0.0, 3.0]"},
    "ReusesBuffer": {"buffers": "note: obs[0] changed"},
    "IgnoresSeed": {
        "seeding": "failed: after 0 calls, obs[0] is",
        "shared state": "unknown",
        "same numbers": "failed: after 0 calls, obs[0, 0] is",
        "prefetch": "unknown",
        "replay": "note: unsafe",
    },
    "GlobalGenerator": {
        "seeding": "failed",
        "shared state": "failed: it draws from the global generator of numpy.random",
        "same numbers": "failed",
        "prefetch": "unknown",
        "replay": "note",
    },
    "SharesState": {
        "shared state": "failed: after 1 calls, obs[0] is",
        "same numbers": "failed",
    },
    "OwnGenerator": {"replay": 'note: safe only with seeding="episode"'},
    "ReportsTime": {"seeding": "note: a seeded run repeats, apart from info['clock']"},
    "normalised": {},
    "with_a_curriculum": {"prefetch": "note: unsafe", "replay": "note: unsafe"},
}


@pytest.mark.parametrize("name", FAULTS)
def test_check_finds_each_fault_and_no_other(name):
    done = run(
        "check",
        f"tests.integrations.cli.faulty_envs:{name}",
        "--json",
        "--steps=20",
        "--num-envs=2",
    )
    findings = [it for it in json.loads(done.stdout)["findings"] if it["status"] != "ok"]
    assert [finding["check"] for finding in findings] == list(FAULTS[name])
    for finding in findings:
        assert "{status}: {detail}".format(**finding).startswith(FAULTS[name][finding["check"]])
        assert finding["remedy"] or finding["status"] == "unknown"
    assert done.returncode == any(it.startswith("failed") for it in FAULTS[name].values())


@pytest.mark.parametrize("name", ["deep-sea-treasure-v0", "mpe2.simple_spread_v4:parallel_env"])
def test_check_passes_vector_rewards_and_several_agents(name):
    pytest.importorskip("mpe2")
    done = run("check", name, "--steps=30", "--num-envs=2")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "60 steps are as" in done.stdout


@pytest.mark.parametrize("command", ["", "bench", "check", "replay", "tune"])
def test_every_command_has_help(command):
    done = CliRunner().invoke(app, [*command.split(), "--help"])
    assert (done.exit_code, "Usage" in done.output) == (0, True), done.exception


@pytest.mark.parametrize("command", ["bench", "check", "replay", "tune"])
def test_a_missing_argument_is_a_usage_error(command):
    done = CliRunner().invoke(app, [command])
    assert (done.exit_code, "Missing argument" in done.output) == (2, True), done.exception


def test_the_line_that_tune_prints_runs():
    kwargs = '{"sutton_barto_reward": true}'
    done = run("tune", "CartPole-v1", "--seconds=2", "--max-envs=8", "--env-kwargs", kwargs)
    names = {"stepwell": stepwell, "gymnasium": gymnasium}
    exec(done.stdout.splitlines()[-1], names)
    with names["envs"] as envs:
        assert envs.get_attr("_sutton_barto_reward")[0] is True


def test_tune_keeps_a_batch_size_that_is_given():
    done = run(
        "tune", "tests.integrations.cli.faulty_envs:Waits", "--seconds=2", "--num-envs=3", "--json"
    )
    result = json.loads(done.stdout)
    assert {trial["num_envs"] for trial in result["trials"]} == {3}
    assert result["costs"]["step"] >= 0.005
    assert "[tests.integrations.cli.faulty_envs.Waits] * 3" in result["python"]


@pytest.mark.parametrize(("name", "threads"), [("Waits", ", threads=True"), ("Awaits", "")])
def test_tune_advises_side_by_side_where_there_is_no_time_for_a_process_each(name, threads):
    size = 30 * tune.usable_cores()
    named = f"tests.integrations.cli.faulty_envs:{name}"
    done = run("tune", named, "--seconds=3", f"--num-envs={size}")
    assert done.stdout.endswith(f"workers={tune.usable_cores()}{threads})\n"), done.stderr


def test_the_short_list_follows_the_costs(monkeypatch):
    def layouts(step=1e-3, reset=1e-3, reset_share=0.01, cpu_share=1):
        return tune.short_list(Costs(step, reset, 100, reset_share, cpu_share, 0), [16])

    monkeypatch.setattr(tune, "usable_cores", lambda: 4)
    assert layouts() == [Layout(16, 4)]
    assert layouts(step=1e-6) == [Layout(16, 4), Layout(16, 0)]
    assert layouts(cpu_share=0.1)[:2] == [Layout(16, 4, threads=True), Layout(16, 16)]
    assert Layout(16, 4, 1) in layouts(reset=0.02, reset_share=0.9)
    assert tune.batch_sizes(100) == [4, 16, 64, 100]
