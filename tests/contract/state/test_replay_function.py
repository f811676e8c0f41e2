"""`stepwell.replay`."""

import asyncio

import gymnasium as gym
import pytest
from gymnasium.envs.registration import EnvSpec

import stepwell
from stepwell._pool.storage import failure_file
from tests.support import brittle, format_2
from tests.support.edits import edits
from tests.support.envs import Counter, SimulatorError, break_down, when
from tests.support.runs import SENSITIVE
from tests.support.scripts import ROOT

DATA = ROOT / "tests/support/data"


def record(env_fn, folder, error=SimulatorError, action=1, **options):
    def run():
        pool.set_attr("goal", 3)
        pool.reset(seed=0)
        for _ in range(9):
            pool.step([action])

    options = {"failure_dir": folder, **options}
    with stepwell.Pool([env_fn], **options) as pool, pytest.raises(error):
        run()
    (path,) = folder.iterdir()
    return path


def scaled(by=2, **hooks):
    return gym.wrappers.TransformReward(Counter(0, 5, **SENSITIVE, **hooks), lambda it: by * it)


@pytest.mark.parametrize(
    "hooks", [{"on_step": when(break_down, t=3)}, {"on_reset": break_down}], ids=list
)
def test_any_factory_meets_its_failure_again(hooks, tmp_path):
    path = record(lambda: scaled(**hooks), tmp_path)
    with pytest.raises(SimulatorError):
        stepwell.replay(path, lambda: scaled(**hooks))
    assert stepwell.replay(path, scaled) is None


def test_another_episode_is_not_taken_for_a_mended_one(tmp_path):
    path = record(lambda: scaled(on_step=when(break_down, t=3)), tmp_path, workers=0)
    with pytest.raises(stepwell.ReplayError, match="another episode"):
        stepwell.replay(path, lambda: scaled(by=3))


def test_an_async_environment(tmp_path):
    class Talker:
        async def reset(self, seed=None):
            self.left = ["a", "b"]
            return "hello", {}

        async def step(self, action):
            await asyncio.sleep(0)
            return self.left.pop(), 1.0, False, False, {}

        goal = 0

    with pytest.raises(IndexError):
        stepwell.replay(record(Talker, tmp_path, IndexError, "go", workers=0), Talker)


def test_the_wrappers_of_an_async_environment_are_the_users_alone(tmp_path):
    class Waiting(Counter):
        spec = EnvSpec("Waiting-v0")

        async def step(self, action):
            break_down(self)

    path = record(lambda: gym.Wrapper(Waiting()), tmp_path, workers=0)
    assert failure_file.read(path).recipe.wrappers == ["Wrapper"]


def test_a_setting_that_needs_a_first_reset_gets_one(tmp_path):
    class Lazy(Counter):
        def configure(self):
            self.seeds[0], self.on_step = None, break_down

    with stepwell.Pool([Lazy], failure_dir=tmp_path) as pool:
        pool.reset(seed=0)
        pool.broadcast("configure")
        pool.reset(seed=1)
        with pytest.raises(SimulatorError):
            pool.step([0])
    with pytest.raises(SimulatorError):
        stepwell.replay(next(tmp_path.iterdir()), Lazy)


def test_files_of_every_format_open():
    with pytest.raises(SimulatorError):
        stepwell.replay(DATA / "failure-v1.stepwell", brittle.raises_in_step)
    with pytest.raises(OverflowError, match="four is too many"):
        stepwell.replay(DATA / "failure-v2.stepwell", format_2.make)


def test_every_field_of_a_failure_file_can_be_edited(tmp_path):
    def make():
        return gym.wrappers.NormalizeReward(gym.make("CartPole-v1"))

    def run():
        pool.reset(seed=0)
        for action in (0, 1, 0, 2):
            pool.step([action])

    options = {"journal": True, "failure_dir": tmp_path, "workers": 0}
    with stepwell.Pool([make], **options) as pool, pytest.raises(AssertionError):
        run()
    (path,), outcomes = tmp_path.iterdir(), {}
    for name, data in edits(path.read_bytes(), "failure"):
        path.write_bytes(data)
        try:
            stepwell.replay(path, make)
        except Exception as error:
            # The environment's own is an AssertionError, and an edited action may cause one too.
            is_clear = str(path) in str(error) or "invalid" in str(error)
            outcomes.setdefault(type(error) if is_clear else f"{name}: {error!r}", name)
    assert outcomes.keys() - {stepwell.ReplayError} == {ValueError, AssertionError}, [*outcomes]
