"""`stepwell.sb3.PPO` and `A2C`, against SB3's own loop with the same actions."""

import copy
import inspect
import logging
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

pytest.importorskip("stable_baselines3")

import stable_baselines3 as sb3
import torch
from stable_baselines3.common import env_util, vec_env
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import obs_as_tensor

import stepwell.sb3
from stepwell._adapters import spinning_threads
from stepwell._adapters.on_policy.export import export
from stepwell.sb3 import A2C, PPO, SubprocVecEnv
from tests.support.compare import assert_identical
from tests.support.envs import Counter, sample_observation, when
from tests.support.faults import kill, once
from tests.support.scripts import run_python

IN_WORKERS = {"workers": 2}
SAME_STEP = {"autoreset_mode": "SameStep"}
STEPS, ENVS = 16, 4
BOX, IMAGE = spaces.Box(-3, 5, (3,), np.float64), spaces.Box(0, 255, (36, 36, 1), np.uint8)
NARROW = spaces.Box(-0.5, 0.5, (2,))
SMALL = {"n_steps": STEPS, "batch_size": 32, "n_epochs": 1, "seed": 0, "device": "cpu"}


@pytest.fixture(autouse=True)
def _one_thread():
    torch.set_num_threads(1)  # A process with OpenMP's threads must not fork.


def monitored(index, observation_space, action_space, **hooks):
    """Episodes of 2 to 5 steps, of which those of odd environments are truncated."""
    env = Counter(
        *(index, 2 + index),
        truncate=index % 2,
        observation_space=observation_space,
        action_space=action_space,
        observe=sample_observation,
        pay=lambda env: float(np.sum(env.actions[-1])) + env.t,
        inform=lambda env: {"is_success": env.episode % 2 == 0, "t": env.t},
        **hooks,
    )
    return Monitor(env)


def env_fns(observation_space=BOX, action_space=NARROW, **hooks):
    return [partial(monitored, i, observation_space, action_space, **hooks) for i in range(ENVS)]


class Watcher(BaseCallback):
    """Keeps what each call was shown, and adds a bonus to the rewards as callbacks may."""

    def __init__(self, stop_at=None):
        super().__init__()
        self.seen, self.names, self.stop_at = [], [], stop_at

    def _on_step(self):
        own = self.locals
        infos = copy.deepcopy(own["infos"])
        for info in infos:
            info.get("episode", {}).pop("t", None)
        shown = [own[name] for name in ("new_obs", "rewards", "dones", "clipped_actions")]
        shown += [own["obs_tensor"], own["values"], own["log_probs"], own["actions"], infos]
        self.seen.append(copy.deepcopy([self.num_timesteps, own["n_steps"], *shown]))
        self.names.append(set(own))
        own["rewards"] += 0.25
        return self.n_calls != self.stop_at


def assert_close(actual, expected, where="result"):
    assert isinstance(expected, type(actual)), where  # `DummyVecEnv` has ordered dicts.
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_close(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_close(*pair, f"{where}[{index}]")
    else:
        close = {"rtol": 1e-4, "atol": 1e-5, "strict": True, "err_msg": where}
        np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), **close)


def rollouts(model, count, callback=None, before_each=lambda: None):
    """Collects without training, and returns the contents of the buffer each time."""
    _, callback = model._setup_learn(10**6, callback)
    names = "observations actions rewards episode_starts values log_probs advantages returns"
    contents = []
    for _ in range(count):
        before_each()
        assert model.collect_rollouts(model.env, callback, model.rollout_buffer, STEPS)
        assert model.rollout_buffer.full
        contents.append({name: getattr(model.rollout_buffer, name) for name in names.split()})
    return contents


def force(model, contents):
    """Makes a stock model draw the actions that are in these buffers."""
    policy, shape = model.policy, model.action_space.shape
    remaining = iter(np.concatenate([each["actions"] for each in contents]))

    def forward(obs):
        actions = torch.as_tensor(next(remaining))
        actions = actions.float() if isinstance(model.action_space, spaces.MultiBinary) else actions
        values, log_probs, _ = policy.evaluate_actions(obs, actions if shape else actions[:, 0])
        return actions.reshape(-1, *shape), values, log_probs

    policy.forward = forward


def stacked(envs):
    return vec_env.VecFrameStack(envs, 3)


def unchanged(envs):
    return envs


def rewards_normalised(envs):
    return vec_env.VecCheckNan(vec_env.VecNormalize(envs, norm_obs=False))


MIXED = spaces.Dict(a=BOX, b=spaces.Discrete(3), c=spaces.MultiDiscrete([2, 3]))
PICTURED = spaces.Dict(a=BOX, picture=IMAGE)
CASES = {
    "continuous": ("workers", "MlpPolicy", BOX, NARROW, unchanged),
    "matrix": ("workers", "MlpPolicy", spaces.Box(0, 1, (2, 2)), spaces.Box(0, 1, (2, 3)), stacked),
    "discrete": ("workers", "MlpPolicy", spaces.Discrete(4), spaces.Discrete(3), unchanged),
    "dict": ("workers", "MultiInputPolicy", MIXED, spaces.MultiDiscrete([2, 4]), unchanged),
    "binary": ("workers", "MlpPolicy", IMAGE, spaces.MultiBinary(3), rewards_normalised),
    "extracted": (
        "workers",
        "MlpPolicy",
        MIXED,
        NARROW,
        partial(vec_env.VecExtractDictObs, key="a"),
    ),
    "cnn": ("caller", "CnnPolicy", IMAGE, spaces.Discrete(3), stacked),
    "cnn in a dict": ("caller", "MultiInputPolicy", PICTURED, NARROW, stacked),
}


@pytest.mark.parametrize("watched", [False, True], ids=["alone", "with a callback"])
@pytest.mark.parametrize("name", CASES)
def test_the_buffer_holds_what_sb3_computes_for_the_same_transitions(name, watched):
    route, policy, observation_space, action_space, wrap = CASES[name]
    factories = env_fns(observation_space, action_space)
    watchers = [Watcher(), Watcher()] if watched else [None, None]
    with SubprocVecEnv(factories, **IN_WORKERS) as envs:
        ours = PPO(policy, wrap(envs), **SMALL)
        assert ours.rollout_route == route
        contents = rollouts(ours, 2, watchers[0])
    stock = sb3.PPO(policy, wrap(vec_env.DummyVecEnv(factories)), **SMALL)
    force(stock, contents)
    assert_close(contents, rollouts(stock, 2, watchers[1]))
    assert_close(ours._last_obs, stock._last_obs)
    assert ours.num_timesteps == stock.num_timesteps
    assert ours.ep_success_buffer == stock.ep_success_buffer
    assert [it["r"] for it in ours.ep_info_buffer] == [it["r"] for it in stock.ep_info_buffer]
    if watched:
        assert_close(watchers[0].seen, watchers[1].seen)
        assert watchers[0].names[0] >= watchers[1].names[0]


@pytest.mark.parametrize(
    ("policy", "space", "wrap"),
    [("MlpPolicy", BOX, stacked), ("MultiInputPolicy", spaces.Dict(a=BOX, b=BOX), unchanged)],
)
def test_observation_statistics_are_frozen_for_a_rollout_and_then_merged(policy, space, wrap):
    with SubprocVecEnv(env_fns(space), **IN_WORKERS) as envs:
        ours = PPO(policy, wrap(vec_env.VecNormalize(envs, clip_obs=1.5)), **SMALL)
        contents = rollouts(ours, 2)
    normaliser = vec_env.VecNormalize(vec_env.DummyVecEnv(env_fns(space)), clip_obs=1.5)
    stock, held_back = sb3.PPO(policy, wrap(normaliser), **SMALL), []

    def each_of(layer):
        return list(layer.obs_rms.values()) if policy != "MlpPolicy" else [layer.obs_rms]

    def freeze_after_the_first():
        for own in each_of(normaliser) if stock.num_timesteps else ():
            own.update = lambda batch, own=own: held_back.append((own, batch))

    force(stock, contents)
    assert_close(contents, rollouts(stock, 2, before_each=freeze_after_the_first))
    for own, batch in held_back:
        type(own).update(own, batch)
    theirs = [*each_of(normaliser), normaliser.ret_rms]
    merged = [*each_of(ours.get_vec_normalize_env()), ours.get_vec_normalize_env().ret_rms]
    for actual, expected in zip(merged, theirs, strict=True):
        assert type(actual) is type(expected)
        assert_close([actual.mean, actual.var], [expected.mean, expected.var])
        assert actual.count == pytest.approx(expected.count)


ACTIVATIONS = [getattr(torch.nn, it) for it in ("ReLU", "LeakyReLU", "ELU", "Sigmoid", "SiLU")]


@pytest.mark.parametrize(
    ("space", "activation"),
    [
        *[(spaces.Box(-99, 99, (2,)), activation) for activation in ACTIVATIONS],
        (spaces.Discrete(3), torch.nn.Tanh),
        (spaces.MultiDiscrete([2, 3]), torch.nn.Tanh),
        (spaces.MultiBinary(3), torch.nn.Tanh),
    ],
)
@pytest.mark.parametrize("observation_space", [MIXED, IMAGE], ids=["dict", "image"])
def test_the_numpy_actor_draws_as_the_policy_does(observation_space, space, activation):
    kind = "MultiInputPolicy" if observation_space is MIXED else "MlpPolicy"
    settings = {"activation_fn": activation, "log_std_init": -1, "net_arch": [8, 8]}
    envs = vec_env.DummyVecEnv(env_fns(observation_space, space)[:1])
    model, count = sb3.PPO(kind, envs, policy_kwargs=settings, **SMALL | {"batch_size": 16}), 8000
    model.policy.action_net.weight.data *= 150  # They start near zero.
    one = model.env.reset()
    repeat = partial(np.repeat, repeats=count, axis=0)
    obs = {key: repeat(one[key]) for key in one} if isinstance(one, dict) else repeat(one)
    actor = export(model.policy, [])
    noise = actor.sampler.noise(np.random.default_rng(0), (1, count))[0]
    ours = actor(obs, None, None, noise).actions
    theirs = model.policy(obs_as_tensor(obs, "cpu"))[0].detach().numpy()
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    np.testing.assert_allclose(ours.mean(0), theirs.mean(0), atol=0.04)
    np.testing.assert_allclose(ours.std(0), theirs.std(0), atol=0.04)


def weights(model):
    return [tensor.numpy() for tensor in model.policy.state_dict().values()]


@pytest.mark.parametrize("policy", ["MlpPolicy", "CnnPolicy"])
def test_a_seeded_run_repeats_even_when_a_worker_is_killed(policy, tmp_path):
    def trained(**hooks):
        factories = env_fns(IMAGE, on_step=hooks.get("on_step", lambda env: None))
        with SubprocVecEnv(factories, on_failure="replay", **IN_WORKERS) as envs:
            model = PPO(policy, envs, **SMALL).learn(3 * STEPS * ENVS)
            return weights(model), envs.pool.statistics().worker_deaths

    expected, _ = trained()
    killed = trained(on_step=when(once(tmp_path / "done", kill), index=1, episode=7, t=2))
    assert_identical(killed, (expected, 1))


class Scaled(vec_env.VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        obs, *rest = self.venv.step_wait()
        return obs * 2, *rest


class Counting(RolloutBuffer):
    def add(self, *arguments):
        super().add(*arguments)


@pytest.mark.parametrize(
    ("wrap", "settings", "reason"),
    [
        (Scaled, {}, "Scaled may change what the policy sees"),
        (unchanged, {"use_sde": True}, "gSDE"),
        (unchanged, {"rollout_buffer_class": Counting}, "Counting has its own add"),
        (lambda _: vec_env.DummyVecEnv(env_fns()), {}, "DummyVecEnv, and not from"),
    ],
)
def test_what_no_fast_route_can_do_is_sb3s_own_loop_and_says_why(wrap, settings, reason, caplog):
    trained = []
    for algorithm in PPO, sb3.PPO:
        with SubprocVecEnv(env_fns(), **IN_WORKERS) as envs:
            trained.append(algorithm("MlpPolicy", wrap(envs), **SMALL, **settings).learn(128))
    assert trained[0].rollout_route == "lock step"
    assert_identical(*map(weights, trained))
    (line,) = [record.getMessage() for record in caplog.records if record.name == "stepwell"]
    assert reason in line


class Greedy(ActorCriticPolicy):
    def forward(self, obs, deterministic=False):
        return super().forward(obs, True)


def test_a_policy_that_numpy_would_not_equal_runs_in_the_caller(caplog):
    caplog.set_level(logging.INFO, "stepwell")
    with SubprocVecEnv(env_fns(), **IN_WORKERS) as envs:
        assert abs(rollouts(PPO(Greedy, envs, **SMALL), 1)[0]["actions"]).max() < 0.1
        assert "Greedy has its own forward" in caplog.text
        gelu = PPO("MlpPolicy", envs, policy_kwargs={"activation_fn": torch.nn.GELU}, **SMALL)
        hooked = PPO("MlpPolicy", envs, **SMALL)
        hooked.policy.action_net.register_forward_hook(lambda *arguments: None)
        assert gelu.rollout_route == hooked.rollout_route == "caller"


def test_a_callback_that_uses_the_environments_gets_lock_step_from_then_on(caplog):
    class Asking(BaseCallback):
        def _on_rollout_start(self):
            self.training_env.set_attr("goal", self.num_timesteps)

        def _on_step(self):
            if self.num_timesteps > 2 * STEPS * ENVS:
                in_step.append(self.training_env.get_attr("t")[3] == self.n_calls % 5)
            return True

    in_step = []
    with SubprocVecEnv(env_fns(), **IN_WORKERS) as envs:
        PPO("MlpPolicy", envs, **SMALL).learn(4 * STEPS * ENVS, Asking())
    assert not all(in_step[:STEPS])
    assert in_step[STEPS:] == [True] * STEPS
    (line,) = [record.getMessage() for record in caplog.records if record.name == "stepwell"]
    assert "use them in _on_rollout_start" in line


def test_a_callback_stops_training_and_a_later_learn_goes_on():
    with SubprocVecEnv(env_fns(), **IN_WORKERS) as envs:
        model, watcher = PPO("MlpPolicy", stacked(envs), **SMALL), Watcher(stop_at=STEPS + 3)
        model.learn(1000, watcher)
        assert (model.num_timesteps, model._n_updates) == ((STEPS + 3) * ENVS, 1)
        assert_identical(model._last_obs[:, -3:], envs.pool.observe())
        assert model.learn(1, reset_num_timesteps=False)._n_updates == 2


@pytest.mark.parametrize(("algorithm", "stock"), [(PPO, sb3.PPO), (A2C, sb3.A2C)])
def test_a_users_script_logs_evaluates_saves_and_loads(algorithm, stock, tmp_path, caplog):
    make = partial(stepwell.sb3.make_vec_env, "CartPole-v1", vec_env_kwargs=IN_WORKERS)
    envs = vec_env.VecNormalize(make(4, monitor_dir=tmp_path))
    judge = EvalCallback(vec_env.VecNormalize(make(1), training=False), eval_freq=40, verbose=0)
    saver = CheckpointCallback(40, tmp_path, save_vecnormalize=True)
    model = algorithm("MlpPolicy", envs, n_steps=32, device="cpu")
    model.set_logger(sb3.common.logger.configure(str(tmp_path), ["csv"]))
    model.learn(400, [judge, saver], log_interval=1)
    model.logger.close()
    assert model.rollout_route == "workers"
    assert judge.best_mean_reward > 5
    assert "rollout/ep_rew_mean" in (tmp_path / "progress.csv").read_text()
    saved = vec_env.VecNormalize.load(tmp_path / "rl_model_vecnormalize_320_steps.pkl", envs.venv)
    assert type(saved.obs_rms) is type(envs.obs_rms)

    model.save(tmp_path / "ours")
    script = (
        f"import sys, stable_baselines3 as sb3; sys.modules['stepwell'] = None\n"
        f"sb3.{stock.__name__}.load('ours').save('theirs')"
    )
    run_python("-W", "error::UserWarning", "-c", script, cwd=tmp_path)
    loaded = algorithm.load(tmp_path / "theirs", envs, device="cpu")
    assert_identical(weights(loaded), weights(model))
    assert loaded.learn(128).rollout_route == "workers"
    envs.close()
    judge.eval_env.close()
    returns, lengths, _ = np.loadtxt(tmp_path / "0.monitor.csv", delimiter=",", skiprows=2).T
    assert returns.tolist() == lengths.tolist() != []
    assert not [record for record in caplog.records if record.name == "stepwell"]


def test_a_batched_simulator_is_stepped_as_it_is_in_silence(caplog):
    envs = stepwell.sb3.Sb3VecEnvWrapper(gym.make_vec("CartPole-v1", 4, "sync", SAME_STEP))
    assert PPO("MlpPolicy", envs, **SMALL).learn(64).rollout_route == "lock step"
    assert not [record for record in caplog.records if record.name == "stepwell"]


def test_make_vec_env_takes_sb3s_arguments():
    def defaults(function):
        return [(it.name, it.default) for it in inspect.signature(function).parameters.values()]

    assert defaults(stepwell.sb3.make_vec_env) == defaults(env_util.make_vec_env)


def test_a_torch_policy_may_take_and_return_tensors():
    generator, cell = torch.Generator().manual_seed(0), torch.nn.GRUCell(3, 2)

    def policy(obs, env_ids, episode_start, state):
        state = cell(torch.as_tensor(obs).float(), state).detach()
        noise = torch.rand(len(obs), 2, generator=generator)
        return stepwell.PolicyOutput(state + noise, {"noise": noise}, state)

    with stepwell.Pool(env_fns(), workers=2) as pool:
        pool.reset(seed=0)
        rollout = pool.collect(policy, 3, env_ids=[3, 0, 2], state=torch.zeros(3, 2))
    assert len(np.unique(rollout.record["noise"])) == 18
    last = rollout.actions[-1] - rollout.record["noise"][-1]
    np.testing.assert_allclose(rollout.state.numpy(), last, atol=1e-6)


@pytest.mark.parametrize(
    ("threads", "policy", "lines"), [(2, "active", 1), (2, "passive", 0), (1, "active", 0)]
)
def test_spinning_threads_are_reported_once_and_only_if_they_spin(
    threads, policy, lines, monkeypatch, caplog, request
):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    monkeypatch.setenv("OMP_WAIT_POLICY", policy)
    monkeypatch.setattr(spinning_threads, "usable_cores", lambda: 2)
    spinning_threads._log_remedy.cache_clear()
    for _ in range(2):
        with SubprocVecEnv([partial(gym.make, "CartPole-v1")] * 2, workers=2) as envs:
            torch.set_num_threads(threads)
            envs.reset()
            envs.step(np.zeros(2, int))
    assert ["torch.set_num_threads(1)" in line for line in caplog.messages] == [True] * lines
