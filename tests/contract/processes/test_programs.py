"""Whole programs, each in its own interpreter: scripts, one-liners and notebooks."""

import json

import pytest

from stepwell._backends.process.allowance import usable_cores
from tests.support.scripts import ROOT, run_python
from tests.support.skipping import needing

UNGUARDED = """
import gymnasium as gym
import stepwell

with open("top-level-runs", "a") as log:
    print("ran", file=log)

class Echo(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(9)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return action, 0.0, False, False, {"env": Echo}

with stepwell.AsyncVectorEnv([Echo, lambda: Echo()]) as envs:
    envs.reset()
    obs, *_, infos = envs.step([4, 5])
    print(obs.tolist(), infos["env"][0] is Echo)
"""


REGISTERS_IN_MAIN = """
import sys
import gymnasium as gym
import stepwell
from tests.support.envs import Counter

def main():
    gym.register("Late-v0", entry_point=lambda **kwargs: Counter(**kwargs), kwargs={"index": 5})
    options = {"context": None if sys.argv[1] == "default" else sys.argv[1], "workers": 1}
    with stepwell.make_vec("Late-v0", 2, "async", vector_kwargs=options) as envs:
        print(envs.get_attr("index"))
    with stepwell.Pool([lambda: gym.make("Late-v0")] * 2, **options) as pool:
        print(pool.get_attr("index"))

if __name__ == "__main__":
    main()
"""

REPORTS_THREADS = """
import json, os, sys
import threadpoolctl
import stepwell
from tests.support.envs import counters

def threads(env=None):
    return sorted({library["num_threads"] for library in threadpoolctl.threadpool_info()})

before = threads(), dict(os.environ)
with stepwell.Pool(counters(1), context=json.loads(sys.argv[1])) as pool:
    print(*pool.call("run", (threads,)))
    print((threads(), dict(os.environ)) == before)
"""


@pytest.mark.parametrize(
    "launch", ["script", "module", "command", needing("ipykernel", "notebook")]
)
def test_unguarded_code_works_and_runs_once(launch, tmp_path):
    (tmp_path / "train.py").write_text(UNGUARDED)
    arguments = {
        "script": ["train.py"],
        "module": ["-m", "train"],
        "command": ["-c", UNGUARDED],
        "notebook": [ROOT / "tests/support/run_cell.py", UNGUARDED],
    }[launch]
    assert run_python(*arguments, cwd=tmp_path) == ["[4, 5] True"]
    assert (tmp_path / "top-level-runs").read_text() == "ran\n"


@pytest.mark.parametrize("context", ["default", "fresh", "spawn", "forkserver"])
def test_an_id_registered_at_run_time_is_made_in_the_workers(context, tmp_path):
    (tmp_path / "train.py").write_text(REGISTERS_IN_MAIN)
    assert run_python("train.py", context, cwd=tmp_path) == ["(5, 5)"] * 2


@pytest.mark.needs_hardware
@pytest.mark.skipif(usable_cores() < 2, reason="maths libraries use no more threads than cores")
@pytest.mark.parametrize(
    ("context", "variables", "threads"),
    [
        (None, {}, 1),
        ("fresh", {}, 1),
        ("fresh", {"OMP_NUM_THREADS": "2"}, 2),
        (None, {"OPENBLAS_NUM_THREADS": "2"}, 2),
    ],
    ids=str,
)
def test_maths_libraries_get_one_thread_unless_the_user_chose(
    context, variables, threads, tmp_path
):
    in_worker, caller_unchanged = run_python(
        "-c", REPORTS_THREADS, json.dumps(context), cwd=tmp_path, variables=variables
    )
    assert (in_worker, caller_unchanged) == (f"[{threads}]", "True")


def test_importing_stepwell_loads_no_trainer(tmp_path):
    loaded = run_python("-c", "import sys, stepwell; print(*sys.modules, sep='\\n')", cwd=tmp_path)
    assert "stepwell" in loaded
    assert not {"torch", "ray", "stable_baselines3", "mo_gymnasium"} & set(loaded)
