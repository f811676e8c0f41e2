"""`check`, `bench` and `tune` on environments that fail. Each must end, and leave no process."""

import json
import os
import subprocess
import sys
import time
import uuid
from contextlib import suppress

import psutil
import pytest

from stepwell._tools.costs import costs_so_far
from stepwell._tools.workload import Workload
from tests.integrations.cli.faulty_envs import Sound, Waits
from tests.support.scripts import environment

BENCH = "bench", "--num-envs=2", "--rounds=1", "--no-peers"
TUNE = "tune", "--num-envs=1", "--seconds=1"


@pytest.fixture
def start():
    """Starts commands, whose descendants can be told by a variable even once they are orphans."""
    name = uuid.uuid4().hex

    def marked():
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                found += [process] * (process.environ().get("MARK_OF_TEST") == name)
        return found

    def start(*arguments, **kwargs):
        env = (
            "tests.integrations.cli.faulty_envs:Flaky",
            "--env-kwargs",
            json.dumps(kwargs, default=str),
        )
        return subprocess.Popen(
            [sys.executable, "-m", "stepwell", *arguments, *env],
            env=environment({"MARK_OF_TEST": name, "COLUMNS": "200"}),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    start.marked = marked
    yield start
    deadline = time.monotonic() + 20
    while (left := marked()) and time.monotonic() < deadline:
        time.sleep(0.1)
    for process in left:
        process.kill()
    assert not left


def report(process, kind):
    """The JSON of a command that has met one failure, at the line that made it."""
    stdout, stderr = process.communicate()
    assert stdout, stderr
    document = json.loads(stdout)
    (failure,) = document["failures"]
    assert (failure["kind"], "in misbehave" in failure["where"]) == (kind, True)
    return document


def test_check_goes_on_with_the_calls_before_a_crash(start):
    process = start("check", "--json", "--steps=4", "--num-envs=2", how="crash", every=3)
    findings = {it["check"]: it for it in report(process, "crashed")["findings"]}
    assert [it["status"] for it in findings.values()] == ["ok"] * 7 + ["failed"]
    assert findings["same numbers"]["detail"].endswith("(a run failed after 3 calls)")
    assert "SIGABRT" in findings["errors"]["detail"]
    assert process.returncode == 1


@pytest.mark.parametrize("fault", [{"how": "exit", "where": "reset"}, {"spare": "first"}], ids=str)
def test_bench_times_an_environment_that_raises_now_and_then(start, fault, tmp_path):
    process = start(*BENCH, "--json", **fault | {"spare": "spare" in fault and tmp_path / "pid"})
    document = report(process, "raised")
    assert document["restarts"]
    assert document["results"][0]["share"]["median"] > 0
    assert process.returncode == 0


def test_bench_shows_where_its_bare_loops_hang(start, tmp_path):
    process = start(*BENCH, "--json", "--step-timeout=0.5", how="hang-in-c", spare=tmp_path / "pid")
    document = report(process, "hung")
    assert document["limit"]["status"] == "failed"
    assert document["results"][0]["rate"]["median"] > 0
    assert process.returncode == 1


def test_tune_survives_a_hang_and_prints_the_options_that_do(start):
    process = start(*TUNE, "--json", "--step-timeout=0.5", how="hang")
    line = report(process, "hung")["python"]
    assert line.endswith('workers=1, on_failure="restart", step_timeout=0.5, reset_timeout=60)')
    assert process.returncode == 0


def test_a_failing_close_is_shown_and_costs_no_restarts(start):
    process = start(*TUNE, where="close", every=1)
    stdout, _ = process.communicate()
    assert "in misbehave" in stdout
    assert "ConnectionError: the [/licence] server said no" in stdout
    assert ("on_failure" in stdout, process.returncode) == (False, 0)


def test_an_environment_that_cannot_be_built_ends_the_command(start):
    process = start("check", "--reset-timeout=2", how="exit", where="construction", every=1)
    *where, line = process.communicate()[1].splitlines()
    assert "in misbehave" in "".join(where)
    assert (line.endswith("SystemExit: 0"), process.returncode) == (True, 1)


@pytest.mark.skipif(os.name != "posix", reason="needs a parent that can be killed unawares")
def test_killing_bench_ends_its_stuck_processes(start, tmp_path):
    def stuck():
        with suppress(psutil.Error):
            return any("sleep(300)" in " ".join(each.cmdline()) for each in start.marked())

    with start(*BENCH, how="hang", spare=tmp_path / "pid") as process:
        while not stuck():
            assert process.poll() is None
            time.sleep(0.2)
        process.kill()


def measure_costs(workload, seconds):
    return list(costs_so_far(workload, seconds))[-1]


def test_waiting_is_told_from_working():
    assert measure_costs(Workload.probe(Waits, 1), 0.1).waits
    assert not measure_costs(Workload.probe(Sound, 1), 0.1).waits
