"""`learn(..., checkpoint=)` goes on where an earlier call stopped."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

from tests.integrations.trainers.training.oracle import (
    BOX,
    NARROW,
    OFF_POLICY,
    STOCK,
    Acting,
    assert_close,
    build,
    outcome,
    tasks,
)

# isort: split
import stable_baselines3 as sb3
import torch
from stable_baselines3.common import callbacks, env_util, logger, vec_env
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.torch_layers import FlattenExtractor

import stepwell
import stepwell.sb3
from stepwell._training.resuming import folder as folders
from stepwell.sb3 import DQN, PPO, SAC, SubprocVecEnv, make_vec_env
from tests.support.envs import sample_observation
from tests.support.jobs import episodes_in
from tests.support.scripts import ROOT, environment

pytestmark = pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")

STORED = ROOT / "tests/support/data/run-v1"
REPEATING = {"observe": sample_observation, "inform": lambda env: {}}


class Crash(Exception):
    pass


def crash(callback):
    raise Crash


def terminate(callback):
    signal.raise_signal(signal.SIGTERM)


class Counting(callbacks.BaseCallback):
    """Keeps data of its own, and lowers a setting of the model."""

    def _on_training_start(self):
        self.seen = []
        np.random.random()

    def _on_step(self):
        self.seen.append(self.num_timesteps)
        self.model.gamma *= 0.999
        return True


class Killing(callbacks.BaseCallback):
    def __init__(self, is_armed):
        super().__init__()
        self.is_armed = is_armed

    def _on_step(self):
        if self.is_armed and self.n_calls % 19 == 7:
            os.kill(self.training_env.pool.map(lambda env: os.getpid())[0], signal.SIGKILL)
        return True


def in_jobs(job, *endings):
    """Calls `job` with each callback that ends it early, and then with none."""
    for step, ending in endings:
        with pytest.raises(Crash if ending is crash else SystemExit) as raised:
            job(Acting(step, ending))
        assert ending is crash or raised.value.code == 143
    return job(Acting(0, None))


def stopping_at(step):
    return Acting(step, lambda _: False)


NOISE = OrnsteinUhlenbeckActionNoise(np.zeros(2), np.full(2, 0.3))
CASES = {
    "PPO": ("PPO", NARROW, {"use_sde": True}),
    "A2C": ("A2C", NARROW, {"n_steps": 4}),
    "MaskablePPO": ("MaskablePPO", spaces.Discrete(4), {}),
    "SAC": ("SAC", NARROW, {"learning_starts": 50, "n_steps": 3, "buffer_size": 90}),
    "TD3": ("TD3", NARROW, {"action_noise": NOISE}),
    "DDPG": ("DDPG", NARROW, {"train_freq": 3}),
    "DQN": ("DQN", spaces.Discrete(4), {"target_update_interval": 14, "exploration_fraction": 1}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_run_in_several_jobs_ends_as_one_without_a_checkpoint(case, tmp_path):
    name, space, chosen = CASES[case]
    workers = iter([1, 2, 1, 2, 1, 0, 2])

    def job(ending, **keywords):
        factories = tasks(2, BOX, space, **REPEATING)
        base = SubprocVecEnv(factories, on_failure="replay", workers=next(workers))
        judged = vec_env.VecNormalize(vec_env.DummyVecEnv(factories[:1]))
        judged.seed(5)
        with closing(vec_env.VecNormalize(base)) as envs:
            rate = {"learning_rate": lambda left: 1e-3 * left}
            model = build(getattr(stepwell.sb3, name), envs, **chosen, **rate)
            evaluation = callbacks.EvalCallback(
                judged, None, None, 2, 9, tmp_path, None, False, verbose=0
            )
            each = [evaluation, counting := Counting(), ending]
            each += [Killing(bool(keywords) and base.pool.options["workers"] != 0)]
            model.learn(200, each, log_interval=3, **keywords)
            left = outcome(model)
        return left | {"callbacks": [evaluation.evaluations_results, counting.seen]}

    expected = job(Acting(0, None))
    resuming = partial(job, checkpoint=tmp_path / "run", checkpoint_every=0)
    actual = in_jobs(
        resuming, (10, terminate), (45, crash), (50, terminate), (65, terminate), (85, crash)
    )
    rows = len(actual["log"][0])
    assert rows
    expected["log"][0] = expected["log"][0][-rows:]
    assert_close(actual, expected, rtol=0, atol=0)


def cart_poles(folder, kind=PPO, vec_env_cls=None, **settings):
    options = None if vec_env_cls else {"journal": True}
    envs = make_vec_env("CartPole-v1", 2, 0, 0, folder, None, None, vec_env_cls, options)
    defaults = {"n_steps": 50, "batch_size": 50, "n_epochs": 1} if kind is PPO else {}
    return kind("MlpPolicy", vec_env.VecNormalize(envs), seed=0, **defaults | settings)


def steps_on_the_board(folder):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    (events := EventAccumulator(str(folder), tensor_size_guidance={"scalars": 0})).Reload()
    return [it.step for it in events.Tensors("train/loss")]


def test_monitor_files_and_tensorboard_have_no_gap_or_repeat(tmp_path):
    def job(folder, ending, every):
        model = cart_poles(folder, tensorboard_log=str(folder / "board"))
        with closing(model.env):
            try:
                model.learn(1000, ending, checkpoint=folder, checkpoint_every=every)
            finally:
                model.logger.close()
        (folder / "board/PPO_7").mkdir(exist_ok=True)

    job(tmp_path / "calm", None, 600)
    folder = tmp_path / "stormy"
    with pytest.raises(SystemExit):
        job(folder, Acting(120, terminate), 600)
    (folder / "board/PPO_2").mkdir()  # Another run has begun meanwhile.
    in_jobs(partial(job, folder, every=600), (330, crash), (260, terminate))
    job(folder, None, 600)
    assert episodes_in(folder) == episodes_in(tmp_path / "calm")
    assert len(episodes_in(folder)[0]) > 10
    assert steps_on_the_board(folder / "board/PPO_1") == list(range(200, 1001, 100))


@pytest.mark.parametrize("vec_env_cls", [vec_env.DummyVecEnv, SubprocVecEnv])
def test_without_a_journal_episodes_begin_anew_and_all_else_goes_on(vec_env_cls, tmp_path, caplog):
    def job(ending):
        model = cart_poles(tmp_path, PPO, vec_env_cls)
        model.set_logger(logger.configure(str(tmp_path), ["csv"]))
        with closing(model.env), closing(model.logger):
            return model.learn(600, ending, checkpoint=tmp_path)

    with pytest.raises(SystemExit):
        job(Acting(130, terminate))
    before = episodes_in(tmp_path)
    model = job(None)
    assert ["new episodes" in it and "journal=True" in it for it in caplog.messages] == [True]
    assert (model.num_timesteps, model._n_updates) == (600, 6)
    assert round(model.env.obs_rms.count) == 600 + 2 * 2
    for old, rows in zip(before, episodes_in(tmp_path), strict=True):
        assert rows[: len(old)] == old
        assert 0 < len(old) < len(rows)
    header, *rows = [it.split(",") for it in (tmp_path / "progress.csv").read_text().splitlines()]
    assert [int(it[header.index("time/iterations")]) for it in rows] == [1, 2, 3, 4, 5, 6]


def test_a_new_episode_does_not_continue_the_last_in_the_buffer(tmp_path):
    def job(ending):
        model = build(SAC, vec_env.DummyVecEnv(tasks(1)), n_steps=3)
        return model.learn(9, ending, checkpoint=tmp_path)

    buffer = in_jobs(job, (4, terminate)).replay_buffer
    assert buffer.dones[:9, 0].nonzero()[0].tolist() == [2, 3, 6]
    assert (buffer.dones == buffer.timeouts).all()


@pytest.mark.needs(package="ale_py")
def test_atari_begins_new_episodes_and_says_so(tmp_path, caplog):
    def job(ending):
        options = {"vec_env_kwargs": {"journal": True}, "wrapper_kwargs": {"screen_size": 36}}
        envs = stepwell.sb3.make_atari_env("ale_py:BreakoutNoFrameskip-v4", 2, 0, **options)
        with closing(vec_env.VecFrameStack(envs, 2)) as envs:
            model = DQN("CnnPolicy", envs, buffer_size=300, learning_starts=150, seed=0)
            return model.learn(200, ending, checkpoint=tmp_path)

    assert in_jobs(job, (70, terminate)).replay_buffer.size() == 100
    assert any("goes on with new episodes" in it for it in caplog.messages)


def contents(folder):
    return {str(it): it.read_bytes() for it in folder.rglob("*") if it.is_file()}


@pytest.mark.parametrize("stops", [False, True])
def test_a_finished_run_is_only_loaded(stops, tmp_path):
    ending = partial(stopping_at, 30 * stops)
    first = build(PPO).learn(120, ending(), checkpoint=tmp_path)
    before, called = contents(tmp_path), []
    again = build(PPO, seed=1).learn(120, lambda *_: called.append(1), checkpoint=tmp_path)
    assert (called, contents(tmp_path), again.num_timesteps) == ([], before, 60 if stops else 120)
    assert_close(again.get_parameters(), first.get_parameters(), rtol=0, atol=0)
    stock = sb3.PPO.load(tmp_path / "checkpoint/model.zip")
    assert_close(stock.get_parameters(), first.get_parameters(), rtol=0, atol=0)
    assert build(PPO).learn(200, checkpoint=tmp_path).num_timesteps >= 200


def test_a_setting_that_the_script_changes_counts(tmp_path):
    build(PPO).learn(40, checkpoint=tmp_path)
    model = build(PPO, ent_coef=0.5, learning_rate=0).learn(80, checkpoint=tmp_path)
    assert (model.ent_coef, model.policy.optimizer.param_groups[0]["lr"]) == (0.5, 0)


def test_stages_have_a_folder_each(tmp_path):
    def job(ending):
        model = build(PPO).learn(40, checkpoint=tmp_path / "first")
        return model.learn(120, ending, reset_num_timesteps=False, checkpoint=tmp_path / "second")

    model = in_jobs(job, (25, terminate))
    assert model.num_timesteps == 160
    with pytest.raises(ValueError, match="a folder of its own"):
        model.learn(120, reset_num_timesteps=False, checkpoint=tmp_path / "second")


@pytest.mark.parametrize("vec_env_cls", [None, vec_env.DummyVecEnv])
def test_training_goes_on_after_a_finished_run_and_its_logs_stay(vec_env_cls, tmp_path):
    def job():
        model = cart_poles(tmp_path, PPO, vec_env_cls)
        model.set_logger(logger.configure(str(tmp_path), ["csv", "json", "log"]))
        with closing(model.env), closing(model.logger):
            model.learn(200, checkpoint=tmp_path)
            logs = [
                (tmp_path / it).read_text() for it in ("progress.csv", "progress.json", "log.txt")
            ]
            logs.append(episodes_in(tmp_path))
            return logs, model.learn(100, reset_num_timesteps=False).get_parameters()

    first, again = job(), job()
    assert all(first[0])
    assert again[0] == first[0]
    if vec_env_cls is None:
        assert_close(again[1], first[1], rtol=0, atol=0)


class Normalizing(FlattenExtractor):
    def __init__(self, space):
        super().__init__(space)
        self.flatten = torch.nn.BatchNorm1d(3)


def test_views_of_the_policys_tensors_stay_views(tmp_path):
    def job(ending):
        envs = vec_env.DummyVecEnv(tasks(2, BOX, spaces.Discrete(3)))
        settings = {"policy_kwargs": {"features_extractor_class": Normalizing}}
        model = build(DQN, envs, target_update_interval=2, **settings)
        return model.learn(80, ending, checkpoint=tmp_path)

    model = in_jobs(job, (20, terminate))
    target = model.q_net_target.features_extractor.flatten.running_mean
    assert model.batch_norm_stats_target[0].data_ptr() == target.data_ptr()


def test_a_callbacks_clock_starts_anew_and_a_method_of_the_instance_is_called(tmp_path):
    class Timing(Acting):
        def _on_training_start(self):
            self.start = len(starts)
            starts.append(self)

    def job(ending):
        model = build(PPO)
        collect = model.collect_rollouts
        model.collect_rollouts = lambda *all, **named: (
            not calls.append(1) and collect(*all, **named)
        )
        model.learn(120, [Timing(0, None), ending], checkpoint=tmp_path)

    starts, calls = [], []
    in_jobs(job, (25, terminate))
    assert ([it.start for it in starts], len(calls)) == ([0, 1], 3)


def test_a_buffers_file_has_only_the_rows_that_were_reached(tmp_path):
    first = build(SAC, buffer_size=10**6).learn(20, checkpoint=tmp_path).replay_buffer
    path = tmp_path / "checkpoint/replay_buffer.pkl"
    assert path.stat().st_size < 10_000
    (stock := build(sb3.SAC)).load_replay_buffer(path)
    for name in "observations", "next_observations", "actions", "rewards", "dones", "timeouts":
        np.testing.assert_array_equal(
            vars(stock.replay_buffer)[name], vars(first)[name], strict=True
        )


def test_a_second_job_on_a_folder_is_refused(tmp_path):
    def second_job(callback):
        with pytest.raises(stepwell.StepwellError, match="another job"):
            build(PPO).learn(40, checkpoint=tmp_path)
        tried.append(True)

    tried = []
    build(PPO).learn(40, Acting(3, second_job), checkpoint=tmp_path)
    assert tried


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def edited(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


DAMAGE = {
    "model": ("model.zip", flip, "model.zip is not as it was written"),
    "buffer": ("replay_buffer.pkl", lambda it: os.truncate(it, 100), "replay_buffer.pkl is not"),
    "state": ("state.pkl", os.remove, "damaged.*state.pkl"),
    "no manifest": ("manifest.json", os.remove, "is no checkpoint"),
    "empty manifest": ("manifest.json", lambda it: it.write_text(""), "damaged"),
    "list": ("manifest.json", lambda it: it.write_text("[]"), "damaged"),
    "no files": ("manifest.json", edited(files={}), "damaged"),
    "newer": ("manifest.json", edited(version=2), "a later version"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_refused_and_left(damage, tmp_path):
    name, change, message = DAMAGE[damage]
    build(SAC).learn(10, checkpoint=tmp_path)
    change(tmp_path / "checkpoint" / name)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        build(SAC).learn(20, checkpoint=tmp_path)
    assert contents(tmp_path) == before


OTHERS = {
    "algorithm": lambda: build(stepwell.sb3.A2C),
    "network": lambda: build(PPO, policy_kwargs={"activation_fn": torch.nn.ReLU}),
    "optimiser's options": lambda: build(PPO, policy_kwargs={"optimizer_kwargs": {"eps": 1}}),
    "number of environments": lambda: build(PPO, vec_env.DummyVecEnv(tasks(1))),
    "observation space": lambda: build(PPO, vec_env.DummyVecEnv(tasks(2, NARROW))),
    "vector wrappers": lambda: build(PPO, vec_env.VecNormalize(vec_env.DummyVecEnv(tasks()))),
}


@pytest.mark.parametrize("difference", OTHERS)
def test_the_checkpoint_of_another_run_is_refused_and_left(difference, tmp_path):
    build(PPO).learn(40, checkpoint=tmp_path)
    before, model = contents(tmp_path), OTHERS[difference]()
    with pytest.raises(ValueError, match=difference):
        model.learn(80, checkpoint=tmp_path)
    assert (contents(tmp_path), model.num_timesteps) == (before, 0)


@pytest.mark.parametrize(
    "keywords",
    [{"checkpoint": True}, {"checkpoint": ""}, {"checkpoint_every": 5}]
    + [{"checkpoint": "run", "checkpoint_every": it} for it in (-1, "10", np.nan)],
    ids=str,
)
def test_a_bad_argument_is_named(keywords, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((TypeError, ValueError), match=list(keywords)[-1]):
        build(PPO).learn(40, **keywords)
    assert not any(tmp_path.iterdir())


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    def refuse(path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    filling = Acting(50, lambda _: monkeypatch.setattr(folders, "_sync", refuse))
    with pytest.raises(OSError, match="No space") as raised:
        build(PPO).learn(200, filling, checkpoint=tmp_path, checkpoint_every=0)
    assert "is whole" in raised.value.__notes__[0]
    assert [it.name for it in tmp_path.iterdir() if it.is_dir()] == ["checkpoint"]
    assert build(PPO).learn(0, checkpoint=tmp_path).num_timesteps == 80


KILLED_IN_A_SAVE = """
import itertools, os, signal, sys
from tests.integrations.trainers.training.oracle import build
from stepwell.sb3 import PPO

def kill(event, arguments):
    global left
    changes = "open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"
    if event in changes and model.num_timesteps > 40:
        left -= 1
        if left < 0:
            os.kill(os.getpid(), signal.SIGKILL)

build(PPO).learn(40, checkpoint="warm")
for left in itertools.count():
    folder, model = f"run{left}", build(PPO)
    if not os.fork():
        sys.addaudithook(kill)
        model.learn(80, checkpoint=folder, checkpoint_every=0)
        os._exit(0)
    status = os.wait()[1]
    found = build(PPO).learn(0, checkpoint=folder).num_timesteps
    last = build(PPO).learn(120, checkpoint=folder).num_timesteps
    print(found, last, *sorted(os.listdir(folder)))
    if not status:
        break
"""


def test_sigkill_at_any_point_of_a_save_leaves_a_whole_checkpoint(tmp_path):
    variables = environment({"OMP_NUM_THREADS": "1"})
    command = sys.executable, "-c", KILLED_IN_A_SAVE
    printed = subprocess.check_output(command, cwd=tmp_path, env=variables, text=True)
    rows = [line.removesuffix(" checkpoint.lock").split() for line in printed.splitlines()]
    assert len(rows) > 12
    assert {tuple(it) for it in rows} == {(it, "120", "checkpoint") for it in ("40", "80")}


def test_an_earlier_handler_of_sigterm_runs_after_the_save_and_comes_back(tmp_path, request):
    def handler(number, frame):
        seen.append(json.loads((tmp_path / "checkpoint/manifest.json").read_text())["steps"])

    seen, before = [], signal.signal(signal.SIGTERM, handler)
    request.addfinalizer(partial(signal.signal, signal.SIGTERM, before))
    with pytest.raises(SystemExit):
        build(PPO).learn(200, Acting(25, terminate), checkpoint=tmp_path)
    assert (seen, signal.getsignal(signal.SIGTERM)) == ([80], handler)


def test_a_thread_may_train_and_a_callback_may_save_the_model(tmp_path):
    saving = callbacks.CheckpointCallback(15, tmp_path, "model")
    keywords = {"checkpoint": tmp_path / "run"}
    (thread := threading.Thread(None, build(PPO).learn, None, [40, saving], keywords)).start()
    thread.join()
    assert sb3.PPO.load(tmp_path / "run/checkpoint/model.zip").num_timesteps == 40
    assert "collect_rollouts" not in vars(sb3.PPO.load(tmp_path / "model_30_steps"))


def test_every_algorithm_is_tested():
    assert CASES.keys() == STOCK.keys() | OFF_POLICY.keys()


def stored_job(folder, ending):
    """The run that `STORED` holds, which was ended at its step 20."""
    envs = env_util.make_vec_env(
        "CartPole-v1", 2, 0, vec_env_cls=partial(SubprocVecEnv, journal=True)
    )
    with closing(vec_env.VecNormalize(envs)) as envs:
        model = build(DQN, envs, buffer_size=100, policy_kwargs={"net_arch": [3]})
        return model.learn(80, ending, checkpoint=folder).get_parameters()


def test_a_run_of_version_1_goes_on(tmp_path, caplog):
    shutil.copytree(STORED, tmp_path / "stored")
    steps = []
    resumed = stored_job(tmp_path / "stored", lambda *_: not steps.append(1))
    assert_close(resumed, stored_job(tmp_path / "new", None))
    assert (len(steps), caplog.messages) == (20, [])
