"""A seeded run of SAC, TD3, DDPG or DQN ends as stock SB3's does."""

import inspect
import itertools
import logging
import os
import signal
import threading
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.integrations.trainers.training.oracle import (
    ACTIVATIONS,
    BOX,
    BOXES,
    IMAGE,
    NARROW,
    OBSERVATIONS,
    OFF_POLICY,
    Acting,
    Reading,
    assert_close,
    assert_same_run,
    build,
    learn,
    one_of,
    outcome,
    tasks,
    wrappers_for,
)

# isort: split
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common import callbacks, env_util, vec_env
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.sac import policies
from torch import nn

import stepwell.sb3
from stepwell._training import versions
from stepwell.sb3 import SAC, SubprocVecEnv
from tests.support.envs import break_down, sample_observation, when
from tests.support.faults import kill, once
from tests.support.scripts import run_python

THREE = spaces.Discrete(3)
GOALS = spaces.Dict(observation=BOX, achieved_goal=NARROW, desired_goal=NARROW)
SHARED_MEMORY = {"optimize_memory_usage": True}
SHARED_MEMORY["replay_buffer_kwargs"] = {"handle_timeout_termination": False}


def space_for(name):
    return THREE if name == "DQN" else NARROW


def envs_for(name, count=2, observation_space=BOX, **hooks):
    return vec_env.DummyVecEnv(tasks(count, observation_space, space_for(name), **hooks))


def with_goals(factory):
    env = factory()
    env.unwrapped.compute_reward = lambda had, wanted, infos: -np.abs(had - wanted).sum(-1)
    return env


@st.composite
def arguments(draw, name, observation_space, action_space, count):
    widths = st.lists(one_of(1, 5, 16, 35), max_size=3)
    of_policy = {"net_arch": widths, "activation_fn": one_of(*ACTIVATIONS)}
    # Adam's usual epsilon makes a whole step of a gradient that is only rounding.
    of_policy["optimizer_kwargs"] = one_of({"eps": 1e-4}, {"eps": 1e-4, "weight_decay": 0.1})
    own = {
        "seed": st.integers(0, 99),
        "learning_rate": one_of(1e-3, lambda left: 1e-4 + 2e-3 * left),
        "buffer_size": one_of(200, 7 * count),
        "learning_starts": one_of(0, 3 * count),
        "batch_size": one_of(1, 6, 37),
        "tau": one_of(0.005, 0.5, 1),
        "gamma": one_of(0.99, 0.6),
        "train_freq": one_of(1, 3, (2, "step"), *[(1, "episode"), (2, "episode")] * (count == 1)),
        "gradient_steps": one_of(1, 2, *[-1] * (count < 6)),
    }
    buffers = [{}]
    if observation_space is GOALS:
        own |= {"learning_starts": st.just(5 * count), "buffer_size": one_of(200, 20 * count)}
        kinds = [{"goal_selection_strategy": it} for it in ("future", "final", "episode")]
        buffers = [
            {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": it} for it in kinds
        ]
    elif not isinstance(observation_space, spaces.Dict):
        buffers += [{}, {"n_steps": 3}, SHARED_MEMORY]
    if name == "DQN":
        own |= {"target_update_interval": one_of(7, 1000), "max_grad_norm": one_of(10, 0.1)}
        own |= {"exploration_fraction": one_of(0.1, 0.8), "exploration_final_eps": one_of(0, 0.3)}
    else:
        mean = np.zeros(action_space.shape)
        noises = [it(mean, mean + 0.2) for it in (NormalActionNoise, OrnsteinUhlenbeckActionNoise)]
        own["action_noise"] = one_of(None, *noises)
        of_policy["net_arch"] |= st.fixed_dictionaries({"pi": widths, "qf": widths})
        of_policy |= {"n_critics": one_of(1, 2, 5), "share_features_extractor": st.booleans()}
    if name == "TD3":
        own |= {"policy_delay": one_of(1, 2, 3), "target_policy_noise": one_of(0.2, 0)}
        own["target_noise_clip"] = one_of(0.5, 0.1)
    if name == "SAC":
        own |= {"ent_coef": one_of("auto", "auto_0.1", 0.2), "target_entropy": one_of("auto", 1)}
        own["target_update_interval"] = one_of(1, 2)
        if draw(st.booleans()):
            own |= {"use_sde": st.just(True), "sde_sample_freq": one_of(-1, 2)}
            own["use_sde_at_warmup"] = st.booleans()
            of_policy |= {"use_expln": st.booleans(), "clip_mean": one_of(2.0, 0.2, 0.0)}
    chosen = draw(st.fixed_dictionaries(own | {"policy_kwargs": st.fixed_dictionaries(of_policy)}))
    return chosen | draw(one_of(*buffers))


@pytest.mark.parametrize("name", OFF_POLICY)
@settings(max_examples=2 * settings.default.max_examples, phases=[Phase.generate])
@given(data=st.data())
def test_any_run_is_the_same(name, data):
    observation_space = data.draw(one_of(*OBSERVATIONS, GOALS, GOALS))
    action_space = THREE if name == "DQN" else data.draw(one_of(*BOXES))
    count, is_read = data.draw(one_of(1, 2, 6)), data.draw(st.booleans())
    chosen = data.draw(arguments(name, observation_space, action_space, count))
    checking, normalizing, *stacking = wrappers_for(observation_space)
    wrappers = [checking, *stacking * (observation_space is not GOALS)]
    # SB3 needs it to be outermost, so not beneath its own wrapper for images, and to have arrays.
    wrappers += [normalizing] * (observation_space.shape != () and observation_space.dtype != "u1")
    wrappers = [it for it in wrappers if data.draw(st.booleans())]
    kind_of_envs = data.draw(one_of(vec_env.DummyVecEnv, partial(SubprocVecEnv, workers=2)))

    def run(kind):
        factories = [
            partial(with_goals, it) for it in tasks(count, observation_space, action_space)
        ]
        envs = (kind_of_envs if count > 1 else vec_env.DummyVecEnv)(factories)
        for wrap in wrappers:
            envs = wrap(envs)
        reading = Reading() if is_read else None
        return learn(build(kind, envs, **chosen), 2, reading), reading and reading.seen

    assert assert_same_run(name, run).update_route == "fused"


@pytest.mark.parametrize("name", OFF_POLICY)
def test_the_defaults_on_a_real_environment_are_the_same_and_warn_of_nothing(name, caplog):
    def run(kind):
        env_id = "CartPole-v1" if name == "DQN" else "Pendulum-v1"
        model = kind("MlpPolicy", env_id, buffer_size=1000, seed=1)
        model.set_logger(build(OFF_POLICY["SAC"]).logger)
        return model.learn(600 if name == "DQN" else 103)

    model = assert_same_run(name, run)
    assert (model.rollout_route, model.update_route) == ("lock step", "fused")
    assert not caplog.messages


GRADIENTS = {
    "SAC": ("SAC", {}, {}),
    "three critics": ("SAC", {"ent_coef": 0.7}, {"n_critics": 3, "activation_fn": nn.SiLU}),
    "gSDE": ("SAC", {"use_sde": True}, {"clip_mean": 0.3, "log_std_init": -2}),
    "expln": ("SAC", {"use_sde": True}, {"use_expln": True, "log_std_init": 0, "net_arch": [2]}),
    "TD3": ("TD3", {"policy_delay": 1}, {}),
    "DQN": ("DQN", {}, {}),
}


@pytest.mark.parametrize("case", GRADIENTS)
def test_each_gradient_is_autograds(case, monkeypatch):
    name, chosen, of_policy = GRADIENTS[case]
    monkeypatch.setattr(policies, "LOG_STD_MAX", 0.1)  # Some deviations are then at their limit.
    chosen |= {"learning_starts": 99, "policy_kwargs": {"net_arch": [9, 19], **of_policy}}
    results = []
    for kind in getattr(stepwell.sb3, name), OFF_POLICY[name]:
        model = learn(build(kind, envs_for(name), **chosen))
        weights = model.policy.parameters_to_vector()
        model.policy.load_from_vector(weights + np.random.normal(0, 0.05, len(weights)))
        model.train(1, 40)
        assert getattr(model, "update_route", "fused") == "fused"
        # After one step, Adam's averages are a tenth of the gradients.
        states = [it["state"] for it in model.get_parameters().values() if "state" in it]
        results.append([own[at]["exp_avg"] for own in states for at in sorted(own)])
    for actual, expected in zip(*results, strict=True):
        scale = expected.abs().max().item()
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * scale)
        assert scale > 0


def last_layer(model):
    actor = model.q_net if hasattr(model, "q_net") else model.actor
    return [it for it in actor.modules() if type(it) is nn.Linear][-1]


def renew_optimizer(model, kind):
    owner = model.policy if hasattr(model, "q_net") else model.critic
    owner.optimizer = kind(owner.optimizer.param_groups[0]["params"], eps=1e-3)


def negate_rewards(model):
    add = model.replay_buffer.add
    model.replay_buffer.add = lambda a, b, c, reward, *rest: add(a, b, c, -reward, *rest)


def halve_samples(model):
    sample = model.replay_buffer.sample
    model.replay_buffer.sample = lambda size, env: sample(size // 2, env)


def transpose_in_memory(model):
    for it in model.policy.parameters():
        it.data = it.data.t().contiguous().t()


CHANGES = {
    "add": (negate_rewards, "fused"),
    "sample": (halve_samples, "fused"),
    "frozen layer": (lambda it: last_layer(it).requires_grad_(False), "fused"),
    "vector": (
        lambda it: it.policy.load_from_vector(it.policy.parameters_to_vector() / 2),
        "fused",
    ),
    "shared memory": (lambda it: it.policy.share_memory(), "fused"),
    "gaps": (transpose_in_memory, "fused"),
    "settings": (lambda it: vars(it).update(gamma=0.1, tau=0.5, batch_size=20), "fused"),
    "generators": (lambda it: it.set_random_seed(5), "fused"),
    "RMSprop": (partial(renew_optimizer, kind=torch.optim.RMSprop), "fused"),
    "AdamW": (partial(renew_optimizer, kind=torch.optim.AdamW), "torch"),
    "hook": (lambda it: last_layer(it).register_forward_hook(lambda *all: all[2] / 2), "torch"),
}


@pytest.mark.parametrize("name", ["SAC", "TD3", "DQN"])
@pytest.mark.parametrize("change", CHANGES)
def test_what_a_callback_changes_counts(name, change):
    function, route = CHANGES[change]

    def run(kind):
        callback = Acting(14, lambda it: function(it.model))
        return learn(build(kind, vec_env.VecNormalize(envs_for(name))), 3, callback)

    assert assert_same_run(name, run).update_route == route


@pytest.mark.parametrize("had_a_hook", [False, True])
def test_a_new_hook_of_a_parameter_counts(had_a_hook):
    def add_hook(model):
        return last_layer(model).weight.register_hook(torch.neg)

    def run(kind):
        model = build(kind)
        if had_a_hook:  # That leaves an empty dict, which the next hook goes into.
            add_hook(model).remove()
        return learn(model, 3, Acting(14, lambda it: add_hook(it.model)))

    assert assert_same_run("SAC", run).update_route == "torch"


def test_a_new_entropy_coefficient_and_a_new_list_of_critics_count():
    def change(callback):
        model = callback.model
        model.log_ent_coef = torch.full((1,), -1.0, requires_grad=True)
        model.ent_coef_optimizer = torch.optim.Adam([model.log_ent_coef])

    def run(kind):
        both = [Acting(12, change), Acting(18, lambda it: it.model.critic.q_networks.pop())]
        return learn(build(kind), 3, both)

    assert assert_same_run("SAC", run).update_route == "torch"


class Doubling(ReplayBuffer):
    def sample(self, batch_size, env=None):
        data = super().sample(batch_size, env)
        return data._replace(rewards=2 * data.rewards)


UNKNOWN = {
    "CNN": ({"policy": "CnnPolicy"}, "a NatureCNN in place of a FlattenExtractor", "torch"),
    "activation": (
        {"policy_kwargs": {"activation_fn": nn.GELU, "net_arch": [4]}},
        "a GELU",
        "torch",
    ),
    "buffer": ({"replay_buffer_class": Doubling}, "are known", "fused"),
}


@pytest.mark.parametrize("name", ["SAC", "TD3", "DQN"])
@pytest.mark.parametrize("case", UNKNOWN)
def test_what_is_unknown_takes_sb3s_code_and_the_log_has_the_reason_once(name, case, caplog):
    chosen, reason, route = UNKNOWN[case]
    caplog.set_level(logging.INFO, "stepwell")

    def run(kind):
        model = build(kind, envs_for(name, 2, IMAGE if case == "CNN" else BOX), **chosen)
        assert getattr(model, "update_route", route) == route
        return learn(model, 2), model.predict(model._last_obs)

    assert assert_same_run(name, run).update_route == route
    _, of_updates = caplog.messages
    assert reason in of_updates


@pytest.mark.parametrize("method", ["train", "_store_transition", "_sample_action", "predict"])
def test_a_subclass_keeps_its_own_methods(method):
    def run(kind):
        def twice(self, *arguments, **named):
            getattr(kind, method)(self, *arguments, **named)
            return getattr(kind, method)(self, *arguments, **named)

        return learn(build(type("Own", (kind,), {method: twice})))

    assert assert_same_run("SAC", run).update_route == "fused"


@pytest.mark.parametrize("name", OFF_POLICY)
def test_a_callback_evaluates_and_stops_and_the_run_goes_on(name):
    def run(kind):
        (envs := envs_for(name)).seed(0)
        evaluation = callbacks.EvalCallback(envs, eval_freq=5, verbose=0)
        model = learn(build(kind, envs_for(name)), 3, [evaluation, Acting(13, lambda _: False)])
        return learn(model, 1, reset_num_timesteps=False), evaluation.last_mean_reward

    assert_same_run(name, run)


@pytest.mark.parametrize("name", OFF_POLICY)
def test_files_and_buffers_go_both_ways_and_need_no_stepwell(name, tmp_path):
    ours, stock = getattr(stepwell.sb3, name), OFF_POLICY[name]
    model = learn(build(ours, envs_for(name)))
    model.save(tmp_path / "ours")
    model.save_replay_buffer(tmp_path / "ours.pkl")
    script = (
        f"import sys; sys.modules['stepwell'] = None; from stable_baselines3 import {name}\n"
        f"model = {name}.load('ours'); model.load_replay_buffer('ours.pkl')\n"
        "model.save('theirs'); model.save_replay_buffer('theirs.pkl')"
    )
    run_python("-W", "error::UserWarning", "-c", script, cwd=tmp_path)

    def run(kind):
        path = tmp_path / ("theirs" if kind is ours else "ours")
        model = kind.load(path, envs_for(name), device="cpu")
        model.load_replay_buffer(path)
        model.set_logger(build(stock, envs_for(name)).logger)
        return learn(model)

    assert assert_same_run(name, run).update_route == "fused"


@pytest.mark.parametrize("name", OFF_POLICY)
def test_the_arguments_are_sb3s(name):
    ours, stock = getattr(stepwell.sb3, name), OFF_POLICY[name]
    assert inspect.signature(ours) == inspect.signature(stock)
    added = ["checkpoint", "checkpoint_every"]
    names = [[*inspect.signature(it.learn).parameters] for it in (ours, stock)]
    assert names[0] == names[1] + added
    assert issubclass(ours, stock)
    assert issubclass(ours, stepwell.sb3.TD3) == issubclass(stock, OFF_POLICY["TD3"])


def nan_at_the_end(env):
    return np.full(3, np.nan if env.t == 3 else 1.0)


FAULTS = {
    "no steps": ("SAC", {"train_freq": 0}, {}),
    "episodes of several": ("TD3", {"train_freq": (1, "episode")}, {}),
    "negative size": ("DQN", {"batch_size": -1}, {}),
    "fractional size": ("SAC", {"batch_size": 2.5}, {}),
    "no delay": ("TD3", {"policy_delay": 0}, {}),
    "negative noise": ("TD3", {"target_policy_noise": -1}, {}),
    "NaN reward": ("SAC", {}, {"pay": lambda env: np.nan}),
    "NaN with gSDE": ("SAC", {"use_sde": True}, {"observe": nan_at_the_end}),
    "NaN observation": ("SAC", {}, {"observe": nan_at_the_end}),
    "outside the space": ("DQN", {}, {"observation_space": THREE, "observe": lambda env: env.t}),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("fault", FAULTS)
def test_an_error_is_sb3s(fault):
    name, chosen, hooks = FAULTS[fault]
    errors = []
    for kind in getattr(stepwell.sb3, name), OFF_POLICY[name]:
        with pytest.raises(Exception) as raised:  # noqa: PT011
            learn(build(kind, envs_for(name, **hooks), **chosen))
        errors.append((raised.type, str(raised.value)[:25]))
    assert errors[0] == errors[1]


def test_an_action_outside_the_q_values_raises_as_in_sb3():
    envs = vec_env.DummyVecEnv(tasks(2, BOX, spaces.Discrete(3, start=-1)))
    with pytest.raises(RuntimeError, match="out of bounds"):
        learn(build(stepwell.sb3.DQN, envs))


def test_the_bits_are_the_same_on_any_number_of_cores(monkeypatch):
    def run(cores):
        monkeypatch.setattr(stepwell, "usable_cores", lambda: cores)
        model = build(SAC, batch_size=70, policy_kwargs={"net_arch": [150, 150]})
        torch.set_num_threads(cores)
        results = outcome(learn(model))
        torch.set_num_threads(1)
        return results

    assert_close(run(3), run(1), rtol=0, atol=0)


def test_ctrl_c_is_answered_and_leaves_a_model_that_is_saved_and_goes_on(tmp_path, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # Ignored in the background.
    request.addfinalizer(partial(signal.signal, signal.SIGINT, before))
    model = learn(build(SAC))
    (timer := threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT])).start()
    with pytest.raises(KeyboardInterrupt):
        model.train(10**9)
    timer.join()
    model.save(tmp_path / "model")
    assert learn(SAC.load(tmp_path / "model", model.env))._n_updates > model._n_updates


@pytest.mark.parametrize("observation_space", OBSERVATIONS[:3], ids=str)
@pytest.mark.parametrize("case", ["SAC", "gSDE", "TD3", "DQN"])
def test_predict_gives_sb3s_actions(case, observation_space):
    name, chosen, _ = GRADIENTS[case]

    def run(kind):
        model = learn(build(kind, envs_for(name, 2, observation_space), **chosen), 1)
        model.exploration_rate = 0.5
        observations = [model._last_obs, model.env.envs[0].reset()[0]] * 4
        modes = itertools.product(observations, [False, True])
        results = [model.predict(obs, "state", None, mode) for obs, mode in modes]
        latest = model.actor.action_dist.distribution.stddev if name == "SAC" else None
        return model, results, latest

    assert_same_run(name, run)


@pytest.mark.parametrize("name", OFF_POLICY)
def test_an_untested_torch_is_tried_and_the_trial_leaves_no_trace(name, monkeypatch, caplog):
    monkeypatch.setattr(versions, "_obstacles", {})
    monkeypatch.setitem(versions.TESTED, "torch", set())
    model = assert_same_run(name, lambda kind: learn(build(kind, envs_for(name))))
    assert (model.update_route, caplog.messages) == ("fused", [])


def counting(env):
    return np.array([env.index, env.t, 0], np.float64)


def counting_goals(env):
    goal = np.zeros(2, np.float32)
    return {"observation": counting(env), "achieved_goal": goal, "desired_goal": goal}


BUFFERS = {
    "plain": {},
    "several steps": {"n_steps": 3, "gamma": 1},
    "shared memory": SHARED_MEMORY,
    "hindsight": {
        "replay_buffer_class": HerReplayBuffer,
        "replay_buffer_kwargs": {"n_sampled_goal": 0},
    },
    "SB3's loop": {"policy_kwargs": {"activation_fn": nn.GELU, "net_arch": [4]}},
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("buffer", BUFFERS)
def test_the_made_up_row_of_a_lost_episode_never_enters_the_buffer(buffer, count, step):
    """Each real step pays 1, and adds 1 to the second number of the observation."""
    has_goals = buffer == "hindsight"
    hooks = {"observe": counting_goals if has_goals else counting, "pay": lambda env: 1.0}
    hooks["on_step"] = when(break_down, index=0, episode=1, t=step)
    factories = tasks(count, GOALS if has_goals else BOX, **hooks)
    with SubprocVecEnv([partial(with_goals, it) for it in factories], on_failure="restart") as envs:
        model = learn(build(SAC, envs, **BUFFERS[buffer]))
        assert envs.pool.statistics().restarts[0] > 0
        if has_goals:
            model.replay_buffer._get_virtual_samples = model.replay_buffer._get_real_samples
        data = model.replay_buffer.sample(2000)
    obs, next_obs = (it["observation"] if has_goals else it for it in (data[0], data[2]))
    rewards, goes_on = data.rewards[:, 0], data.dones[:, 0] == 0
    assert rewards.min() == 1
    assert (next_obs[:, 1] - obs[:, 1] == rewards)[goes_on].all()
    assert (next_obs[:, 0] == obs[:, 0])[goes_on].all()
    if buffer != "shared memory":  # Only the middle environment has true endings.
        assert (obs[~goes_on, 0] == 1).all()


def test_a_killed_worker_under_replay_changes_no_bit(tmp_path):
    def trained(on_step):
        factories = tasks(observe=sample_observation, inform=lambda env: {}, on_step=on_step)
        with SubprocVecEnv(factories, on_failure="replay", workers=2) as envs:
            return outcome(learn(build(SAC, envs))), envs.pool.statistics().worker_deaths

    expected, _ = trained(lambda env: None)
    killed = trained(when(once(tmp_path / "done", kill), index=1, episode=3, t=2))
    assert_close(killed, (expected, 1), rtol=0, atol=0)


@pytest.mark.needs(package="ale_py")
def test_make_atari_env_gives_sb3s_steps_from_workers():
    results = []
    for make in stepwell.sb3.make_atari_env, env_util.make_atari_env:
        envs = make("ale_py:PongNoFrameskip-v4", 2, 0, wrapper_kwargs={"screen_size": 40})
        steps = [envs.reset(), *(envs.step(np.array([2, 3]))[:3] for _ in range(30))]
        results.append((type(envs), steps))
        envs.close()
    assert results[0][0] is SubprocVecEnv
    assert (
        inspect.signature(stepwell.sb3.make_atari_env).parameters.keys()
        == inspect.signature(make).parameters.keys()
    )
    assert_close(results[0][1], results[1][1], rtol=0, atol=0)
