"""`stepwell bench` as a user runs it. No test here depends on how fast anything is."""

import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from stepwell import usable_cores
from stepwell._tools.contenders import MOST_PROCESSES


def bench(*args, folder=Path(__file__).parent):
    # -P keeps the current directory off the path, as it is for the installed command.
    return subprocess.run(
        [sys.executable, "-P", "-m", "stepwell", "bench", *args],
        cwd=folder,
        env=os.environ | {"COLUMNS": "200"},
        capture_output=True,
        text=True,
        check=False,
    )


def test_the_table_has_every_contender_and_survives_a_failing_peer():
    done = bench("cli_envs:Corridor-v0", "--num-envs", "3", "--rounds", "1")

    assert done.returncode == 0, done.stderr
    rows = {line.split("  ")[0].strip(): line for line in done.stdout.splitlines()}
    for name in ("Limit", "Stepwell", "Gymnasium sync", "Gymnasium async"):
        assert any(character.isdigit() for character in rows[name])
        assert "failed" not in rows[name]
    assert "failed" not in rows["SB3 SubprocVecEnv"]
    assert "cannot run" in rows["EnvPool *"]
    assert "failed: RuntimeError: no [/licence] :smile:" in rows["Native vector env *"]


def test_json_is_all_that_reaches_stdout_and_reflects_the_options():
    done = bench(
        *("cli_envs:make_corridor", "--json", "--no-peers", "--env-kwargs", '{"objectives": 2}'),
        *("--num-envs", "3", "--workers", "1", "--rounds", "2", "--think-ms", "1"),
    )

    assert done.returncode == 0, done.stderr
    assert "prints like a C library" in done.stderr
    run = json.loads(done.stdout)
    (own,) = run["results"]
    assert (run["num_envs"], run["rounds"], run["think_ms"]) == (3, 2, 1)
    assert (own["name"], own["status"], own["note"]) == ("Stepwell", "ok", "workers=1")
    ratios = sorted(a / b for a, b in zip(own["rates"], run["limit"]["rates"], strict=True))
    assert [own["share"]["low"], own["share"]["high"]] == ratios


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["--num-envs", "0"], "--num-envs"),
        (["--workers", "[many]"], "'[many]' is neither 'auto' nor a count"),
        (["--num-envs", "2", "--workers", "3"], "from 0 to 2"),
        (["--think-ms", "nan"], "--think-ms"),
        (["--trace", "absent/out.json"], "no file in a folder"),
        (["--step-timeout", "0"], "not a positive number"),
        (["--env-kwargs", "g=9"], "not a JSON object"),
        (["--env-kwargs", '{"colour": 1}'], "unexpected keyword argument 'colour'"),
    ],
)
def test_a_bad_option_gets_one_line(args, expected):
    done = bench("CartPole-v1", *args)

    assert done.returncode == 2
    assert done.stdout == ""
    (line,) = done.stderr.splitlines()
    assert expected in line


def test_an_environment_that_fails_in_the_workers_ends_the_run(tmp_path):
    kwargs = json.dumps({"lock_path": str(tmp_path / "seat")})
    done = bench("cli_envs:single_seat", "--no-peers", "--env-kwargs", kwargs)

    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("stepwell: Limit failed: FileExistsError")


@pytest.mark.needs_hardware
def test_an_environment_that_waits_is_given_threads_and_more_processes():
    count = usable_cores() + 1
    if count > MOST_PROCESSES:
        pytest.skip("no more processes are tried than this machine has cores")
    arguments = f"--num-envs={count}", "--rounds=1", "--no-peers"
    root = Path(__file__).parents[3]
    done = bench("tests.integrations.cli.faulty_envs:Waits", *arguments, folder=root)

    assert done.returncode == 0, done.stderr
    assert f"bare loops: {count}" in done.stdout
    assert f"Stepwell, workers={count}" in done.stdout
    assert "Stepwell, threads=True" in done.stdout
    assert "The environment waits for" in done.stdout


def test_prefetch_adds_a_row_and_the_share_of_resets():
    done = bench("CartPole-v1", "--num-envs=1", "--prefetch=2", "--rounds=1", "--no-peers")

    assert done.returncode == 0, done.stderr
    assert "Stepwell, prefetch=2" in done.stdout
    assert re.search(r"resets are \d+% of the time", done.stdout)


def test_a_multi_agent_environment_is_timed_beside_supersuit():
    done = bench("mpe2.simple_spread_v4:parallel_env", "--num-envs=2", "--rounds=1", "--json")

    assert done.returncode == 0, done.stderr
    assert [row["status"] for row in json.loads(done.stdout)["results"]] == ["ok"] * 3


def test_a_chart_and_a_timeline_are_written(tmp_path):
    files = "--plot", tmp_path / "out.png", "--trace", tmp_path / "out.json"
    done = bench("CartPole-v1", "--num-envs=4", "--workers=2", "--rounds=1", "--no-peers", *files)

    assert done.returncode == 0, done.stderr
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    tracks = {event["args"]["name"]: event["tid"] for event in events if event["ph"] == "M"}
    assert list(tracks) == ["Caller", "Worker 0", "Worker 1"]
    spans = [e for e in events if e["ph"] == "X" and e["tid"] == tracks["Worker 1"]]
    names = {"step", "reset", "waiting for the slowest", "waiting for the caller"}
    assert {span["name"] for span in spans} == names
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-3 for a, b in itertools.pairwise(spans))
