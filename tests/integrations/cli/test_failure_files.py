"""`failure_dir`, and `stepwell replay`."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from stepwell import Pool, WorkerDiedError
from tests.support import brittle
from tests.support.envs import SimulatorError, noop
from tests.support.runs import play
from tests.support.scripts import ROOT, environment

DATA = ROOT / "tests/support/data"


def replay(*arguments, typed=""):
    command = [sys.executable, "-m", "stepwell", "replay", *map(str, arguments)]
    variables = environment({"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"})
    return subprocess.run(command, env=variables, input=typed, capture_output=True, text=True)


def record(name, folder, **options):
    options = {"journal": True, "failure_dir": folder, "workers": 1, **options}
    with Pool([getattr(brittle, name)] * 2, **options) as pool:
        pool.set_attr("goal", 1)
        with pytest.raises((SimulatorError, WorkerDiedError)) as caught:
            play(pool, 900, seed=0)
    (path,) = folder.iterdir()
    assert (
        f"stepwell replay {path} --env tests.support.brittle:{name} " in caught.value.__notes__[-1]
    )
    return path


@pytest.mark.parametrize(
    "options",
    [{}, {"autoreset_mode": "SameStep"}, {"autoreset_mode": "Disabled", "prefetch": 1}],
    ids=str,
)
@pytest.mark.parametrize("stage", ["step", "reset"])
@pytest.mark.parametrize("fault", ["raises", "crashes"])
def test_the_failure_happens_again(fault, stage, options, tmp_path):
    name = f"{fault}_in_{stage}"
    done = replay(
        record(name, tmp_path / "new", **options), "--env", f"tests.support.brittle:{name}"
    )
    assert done.returncode == (1 if fault == "raises" else -signal.SIGSEGV), done.stdout
    assert ("break_down" if fault == "raises" else "in segfault") in done.stderr
    assert "differ" not in done.stdout


def test_a_version_1_failure_opens_and_a_mended_environment_passes():
    path = DATA / "failure-v1.stepwell"
    assert "gearbox" in replay(path, "--env", "tests.support.brittle:raises_in_step").stderr
    done = replay(path, "--env", "tests.support.brittle:mended")
    assert done.returncode == 0
    assert "steps, as recorded.\nThe failure did not happen again." in done.stdout


def test_a_version_2_failure_opens_with_its_carried_state():
    done = replay(DATA / "failure-v2.stepwell", "--env", "tests.support.format_2:make")
    assert "2 steps, as recorded" in done.stdout
    assert "four is too many" in done.stderr


def test_the_debugger_opens_at_an_exception_and_before_a_crash(tmp_path):
    for name, command, expected in [
        ("raises_in_step", "p env.actions[-2:] == [3, 4]", "True"),
        ("crashes_in_step", "p self.reproducer.actions == [4]", "True"),
    ]:
        path, factory = record(name, tmp_path / name), f"tests.support.brittle:{name}"
        done = replay(path, "--env", factory, "--pdb", typed=f"{command}\nquit\n")
        assert f"(Pdb) {expected}" in done.stdout
        assert "did not happen again" not in done.stdout


def test_an_id_is_enough_and_a_video_shows_the_steps(tmp_path, caplog):
    imageio = pytest.importorskip("imageio.v2")
    options = {"on_failure": "restart", "journal": True, "failure_dir": tmp_path, "workers": 0}
    with Pool([brittle.cartpole], **options) as pool:
        pool.reset()
        for action in (0, 1, 0, 2):
            pool.step([action])
    (path,) = tmp_path.iterdir()
    assert str(path) in caplog.text
    done = replay(path, "--video", tmp_path / "out.mp4")
    assert (done.returncode, "3 steps, as recorded" in done.stdout) == (1, True), done.stderr
    assert "AssertionError" in done.stderr
    with imageio.get_reader(tmp_path / "out.mp4") as video:
        assert video.count_frames() == 4


def test_a_folder_that_cannot_be_written_does_not_hide_the_error(tmp_path):
    (tmp_path / "file").touch()
    with Pool(
        [brittle.cartpole], journal=True, failure_dir=tmp_path / "file" / "x", workers=0
    ) as pool:
        pool.reset()
        with pytest.raises(AssertionError, match="No failure file was written"):
            pool.step(noop(1) + 2)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (DATA / "failure-v1.stepwell", "pass --env module:factory"),
        (DATA / "checkpoint-v1.stepwell", "for pool.restore"),
        (Path(__file__), "no Stepwell file"),
        (DATA / "absent", "No such file"),
    ],
    ids=range(4),
)
def test_a_file_that_cannot_be_run_gets_one_line(path, expected):
    done = replay(path)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, expected in line) == (2, True)
