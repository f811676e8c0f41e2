"""A seeded run ends as stock SB3's does."""

import copy
import itertools
import os
import pickle
import signal
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.integrations.trainers.training.oracle import (
    ACTIVATIONS,
    BOX,
    BOXES,
    CHOICES,
    IMAGE,
    NARROW,
    OBSERVATIONS,
    STEPS,
    STOCK,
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
from stable_baselines3.common import callbacks, vec_env
from stable_baselines3.common.running_mean_std import RunningMeanStd
from torch import nn

import stepwell.sb3
from stepwell._training.routes import Routes
from stepwell.sb3 import PPO, SubprocVecEnv
from tests.support.scripts import run_python

pytestmark = pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")

SCHEDULE = st.sampled_from([0.1, lambda left: 0.05 + 0.2 * left])


@st.composite
def arguments(draw, name, action_space):
    widths = st.lists(one_of(1, 5, 16, 35), max_size=3)
    of_policy = {
        "net_arch": st.one_of(widths, st.fixed_dictionaries({"pi": widths, "vf": widths})),
        "activation_fn": one_of(*ACTIVATIONS),
        "ortho_init": st.booleans(),
        "share_features_extractor": st.booleans(),
    }
    own = {
        "seed": st.integers(0, 99),
        "n_steps": one_of(6, 17, 24),
        "learning_rate": one_of(1e-3, lambda left: 1e-4 + 2e-3 * left),
        "gamma": one_of(0.99, 0.6),
        "gae_lambda": one_of(0.95, 1.0, 0.0),
        "ent_coef": one_of(0.0, 0.1),
        "vf_coef": one_of(0.5, 2),
        "max_grad_norm": one_of(0.5, 100),
        "normalize_advantage": st.booleans(),
        "stats_window_size": one_of(100, 3),
    }
    if name == "A2C":
        own |= {"use_rms_prop": st.booleans(), "rms_prop_eps": one_of(1e-5, 1e-3)}
    else:
        own |= {"batch_size": one_of(6, 12, 200), "n_epochs": one_of(1, 3), "clip_range": SCHEDULE}
        own |= {"clip_range_vf": st.none() | SCHEDULE, "target_kl": one_of(None, 1e-4)}
        of_policy["optimizer_kwargs"] = one_of(None, {"eps": 1e-4, "weight_decay": 0.1})
    if action_space in BOXES:
        of_policy["log_std_init"] = one_of(0.0, -1.0, 0.2)
        if draw(st.booleans()):
            own |= {"use_sde": st.just(True), "sde_sample_freq": one_of(-1, 4)}
            of_policy |= dict.fromkeys(["full_std", "use_expln"], st.booleans())
            if draw(st.booleans()):  # The inverse of a saturated tanh amplifies rounding.
                of_policy |= {"squash_output": st.just(True), "log_std_init": st.just(-3.0)}
                of_policy["ortho_init"] = st.just(True)
    return draw(st.fixed_dictionaries(own | {"policy_kwargs": st.fixed_dictionaries(of_policy)}))


@pytest.mark.parametrize("name", STOCK)
@settings(max_examples=3 * settings.default.max_examples)
@given(data=st.data())
def test_any_run_is_the_same(name, data):
    observation_space = data.draw(one_of(*OBSERVATIONS))
    action_space = data.draw(one_of(*CHOICES, *BOXES * (name != "MaskablePPO")))
    chosen = data.draw(arguments(name, action_space))
    wrappers = data.draw(st.lists(one_of(*wrappers_for(observation_space)), unique=True))
    count, is_read = data.draw(one_of(1, 2, 6)), data.draw(st.booleans())
    kind_of_envs = data.draw(one_of(vec_env.DummyVecEnv, partial(SubprocVecEnv, workers=2)))
    if name == "MaskablePPO" and count * chosen["n_steps"] % chosen["batch_size"] == 1:
        chosen["batch_size"] += 1  # It would normalise one advantage to NaN.

    def run(kind):
        factories = tasks(count, observation_space, action_space)
        envs = (kind_of_envs if count > 1 else vec_env.DummyVecEnv)(factories)
        for wrap in wrappers:
            envs = wrap(envs)
        reading = Reading() if is_read else None
        return learn(build(kind, envs, **chosen), 3, reading), reading and reading.seen

    assert assert_same_run(name, run).update_route == "fused"


@pytest.mark.parametrize("name", ["PPO", "A2C"])
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_the_defaults_on_a_real_environment_are_the_same_and_warn_of_nothing(name, env_id, caplog):
    def run(kind):
        model = kind("MlpPolicy", env_id, seed=1, **{"n_steps": 256} if name == "PPO" else {})
        model.set_logger(build(STOCK[name]).logger)
        return model.learn(512)

    model = assert_same_run(name, run)
    assert (model.rollout_route, model.update_route) == ("lock step", "fused")
    assert not caplog.messages


def test_without_masking_maskable_ppo_is_the_same():
    def run(kind):
        envs = vec_env.DummyVecEnv(tasks(2, BOX, CHOICES[0]))
        return learn(build(kind, envs), use_masking=False)

    assert assert_same_run("MaskablePPO", run).update_route == "fused"


def freeze(model):
    model.policy.mlp_extractor.policy_net[0].requires_grad_(False)


def load_scaled(model):
    model.policy.load_state_dict({key: it / 2 for key, it in model.policy.state_dict().items()})


def replace_layer(model):
    model.policy.mlp_extractor.value_net[1] = nn.ELU(0.5)


def transpose_in_memory(model):
    """Such a tensor is worked on in a copy, as one on a GPU is."""
    weight = model.policy.mlp_extractor.policy_net[2].weight
    weight.data = weight.data.T.contiguous().T


def replace_extractor(model):
    model.policy.features_extractor = nn.Sequential(nn.Flatten(), nn.Softsign())


def renew_optimizer(model, kind=torch.optim.Adam, **options):
    model.policy.optimizer = kind(model.policy.parameters(), eps=1e-4, **options)


def edit_optimizer(model):
    state = copy.deepcopy(model.policy.optimizer.state_dict())
    state["param_groups"][0]["betas"] = 0.5, 0.9
    state["state"][0]["exp_avg"] += 0.1
    model.policy.optimizer.load_state_dict(state)


def hook_module(model):
    model.policy.action_net.register_forward_hook(lambda module, inputs, outputs: outputs + 1)


def narrow_bounds(model):
    model.action_space.low[:], model.action_space.high[:] = -0.1, 0.1


def wrap_add(model):
    add = model.rollout_buffer.add
    model.rollout_buffer.add = lambda obs, action, reward, *rest: add(obs, action, -reward, *rest)


def normalise_weight(model):
    nn.utils.parametrizations.weight_norm(model.policy.action_net)
    renew_optimizer(model)


CHANGES = {
    "bounds": (narrow_bounds, "fused"),
    "space": (lambda it: setattr(it, "action_space", spaces.Box(-0.1, 0.1, (2,))), "fused"),
    "buffer": (wrap_add, "fused"),
    "mean": (lambda it: setattr(it.env.obs_rms, "mean", 0.0), "fused"),
    "parametrization": (normalise_weight, "torch"),
    "frozen layer": (freeze, "fused"),
    "state dict": (load_scaled, "fused"),
    "vector": (
        lambda it: it.policy.load_from_vector(it.policy.parameters_to_vector() / 2),
        "fused",
    ),
    "in place": (lambda it: it.policy.log_std.data.fill_(-1), "fused"),
    "shared memory": (lambda it: it.policy.share_memory(), "fused"),
    "layer": (replace_layer, "fused"),
    "gaps": (transpose_in_memory, "fused"),
    "settings": (lambda it: vars(it).update(gamma=0.1, ent_coef=0.5, batch_size=20), "fused"),
    "new optimiser": (renew_optimizer, "fused"),
    "edited optimiser": (edit_optimizer, "fused"),
    "cleared optimiser": (lambda it: it.policy.optimizer.state.clear(), "fused"),
    "no gradients": (lambda it: it.policy.zero_grad(), "fused"),
    "generators": (lambda it: it.set_random_seed(5), "fused"),
    "environments": (lambda it: it.env.set_attr("total_steps", 3), "fused"),
    "normaliser": (lambda it: setattr(it.env, "training", False), "fused"),
    "statistics": (lambda it: setattr(it.env.obs_rms, "update", len), "fused"),
    "stepping": (lambda it: setattr(it.env.venv, "step_wait", it.env.venv.step_wait), "fused"),
    "extractor": (replace_extractor, "torch"),
    "module's hook": (hook_module, "torch"),
    "tensor's hook": (lambda it: it.policy.log_std.register_hook(torch.neg), "torch"),
    "other optimiser": (partial(renew_optimizer, kind=torch.optim.AdamW), "torch"),
    "amsgrad": (partial(renew_optimizer, amsgrad=True), "torch"),
    "maximize": (lambda it: it.policy.optimizer.param_groups[0].update(maximize=True), "torch"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_a_callback_changes_in_the_middle_of_a_rollout_counts(name):
    change, route = CHANGES[name]

    def run(kind):
        model = build(kind, vec_env.VecNormalize(vec_env.DummyVecEnv(tasks())))
        return learn(model, 3, Acting(STEPS + 5, lambda it: [change(it.model)]))

    assert assert_same_run("PPO", run).update_route == route


@pytest.mark.parametrize("name", ["vector", "shared memory", "state dict"])
def test_what_an_environment_does_to_the_parameters_counts(name):
    def run(kind):
        def change(env):
            if (env.index, env.episode, env.t) == (0, 8, 1):
                CHANGES[name][0](model)

        return learn(model := build(kind, vec_env.DummyVecEnv(tasks(on_step=change))))

    assert_same_run("PPO", run)


def test_parameters_that_move_at_every_step_are_not_read_at_every_step(monkeypatch):
    def run(kind):
        def shrink(local, _):
            model.policy.log_std.data = model.policy.log_std.data - 0.01
            return True

        return learn(model := build(kind), 5, shrink)

    readings, read = [], Routes._read
    monkeypatch.setattr(Routes, "_read", lambda *it: readings.append(it) or read(*it))
    assert assert_same_run("PPO", run).update_route == "fused"
    assert len(readings) < STEPS


def test_parameters_may_be_sent_to_another_process_in_the_middle_of_an_update():
    def run(kind):
        def send(left):  # As a queue's thread may, at any moment.
            model.policy.share_memory()
            junk.extend(torch.full_like(it, np.nan) for it in [*model.policy.parameters()] * 9)
            return 0.2

        junk = []
        return learn(model := build(kind, clip_range=send), 2)

    assert assert_same_run("PPO", run).update_route == "fused"


def test_gradients_that_are_kept_stay_and_an_old_graph_is_refused():
    def run(kind):
        kept, model = [], build(kind)
        for _ in range(2):
            loss = model.policy.predict_values(torch.ones(1, 3)).sum()
            kept.append(learn(model, 1).policy.log_std.grad.numpy())
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        model.policy.zero_grad()
        return model, kept

    assert_same_run("PPO", run)


@pytest.mark.parametrize("use_sde", [False, True])
def test_the_latest_distribution_is_that_of_its_time_and_can_be_pickled(use_sde):
    def run(kind):
        model, obs = build(kind, use_sde=use_sde), np.ones(3)
        with torch.no_grad():
            model.policy.reset_noise() if use_sde else None
            model.predict(obs)
            obs += 1
            load_scaled(model)
        held = pickle.loads(pickle.dumps(model.policy)).action_dist
        seen = [held.distribution.mean, held.distribution.stddev, held.sample()]
        learn(model, 2)
        return model, seen, use_sde and model.policy.action_dist.weights_dist.scale.detach()

    assert_same_run("PPO", run)


def test_a_layer_may_be_frozen_at_first_and_learn_later():
    def run(kind):
        freeze(model := build(kind))
        return learn(model, 3, Acting(STEPS + 5, lambda it: it.model.policy.requires_grad_(True)))

    assert assert_same_run("PPO", run).update_route == "fused"


@pytest.mark.parametrize(
    "method",
    [(nn.Tanh, "forward", lambda self, x: x.sin()), (RunningMeanStd, "update_from_moments", print)],
)
def test_a_method_that_is_patched_in_its_class_counts(method, monkeypatch):
    def run(kind):
        model = build(kind, vec_env.VecNormalize(vec_env.DummyVecEnv(tasks())))
        with monkeypatch.context() as patches:
            return learn(model, 3, Acting(STEPS + 5, lambda it: patches.setattr(*method)))

    assert_same_run("PPO", run)


@pytest.mark.parametrize("space", [NARROW, *CHOICES[:2]], ids=str)
def test_a_callback_may_read_the_policys_latest_distribution(space):
    def run(kind):
        def read(callback):
            held = callback.model.policy.action_dist.distribution
            each = held if isinstance(held, list) else [held]
            seen.extend([type(copy.deepcopy(it)).__name__, it.entropy()] for it in each)

        seen, model = [], build(kind, vec_env.DummyVecEnv(tasks(2, BOX, space)))
        return learn(model, 2, Acting(STEPS + 5, read)), seen

    assert_same_run("PPO", run)


def test_environments_may_draw_from_the_generators_that_the_policy_uses():
    def run(kind):
        factories = tasks(pay=lambda env: torch.rand(1).item() + np.random.random())
        return learn(build(kind, vec_env.DummyVecEnv(factories)))

    assert_same_run("PPO", run)


def in_workers(count=2, *arguments, **hooks):
    return SubprocVecEnv(tasks(count, *arguments, **hooks), workers=2)


def test_a_callback_reads_and_steers_the_workers_at_the_step_that_it_is_at():
    def run(kind):
        def steer(callback):
            seen.append(callback.training_env.get_attr("total_steps"))
            callback.training_env.set_attr("length", 2)

        seen = []
        return learn(build(kind, in_workers()), 2, [Acting(5, steer), Acting(26, steer)]), seen

    assert assert_same_run("PPO", run).rollout_route == "lock step"


def test_a_callback_stops_the_environments_and_the_normaliser_too_and_the_run_goes_on():
    def run(kind):
        model = build(kind, vec_env.VecNormalize(in_workers()))
        learn(model, 9, callbacks.StopTrainingOnMaxEpisodes(7))
        at_the_stop = outcome(model)
        assert sum(map(len, at_the_stop["monitors"][0])) == 14
        return learn(model, 1, reset_num_timesteps=False), at_the_stop

    assert_same_run("PPO", run)


def test_a_feature_that_begins_to_vary_is_normalised_as_by_sb3():
    def observe(env):
        return np.array([0, 0, env.t * (env.episode > 6)], np.float64)

    def run(kind):
        return learn(build(kind, vec_env.VecNormalize(in_workers(observe=observe))))

    assert assert_same_run("PPO", run).rollout_route == "lock step"


@pytest.mark.parametrize("deterministic", [True, False])
def test_evaluation_and_checkpoints_are_the_same(deterministic, tmp_path):
    def run(kind):
        judged = vec_env.VecNormalize(vec_env.DummyVecEnv(tasks(1)), training=False)
        judged.seed(7)
        judge = callbacks.EvalCallback(judged, eval_freq=15, deterministic=deterministic, verbose=0)
        saver = callbacks.CheckpointCallback(25, tmp_path, save_vecnormalize=True)
        learn(
            model := build(kind, vec_env.VecNormalize(vec_env.DummyVecEnv(tasks()))),
            3,
            [judge, saver],
        )
        saved = pickle.loads((tmp_path / "rl_model_vecnormalize_100_steps.pkl").read_bytes())
        return model, judge.last_mean_reward, sorted(vars(saved)), saved.obs_rms.mean

    assert_same_run("PPO", run)


@pytest.mark.parametrize("name", STOCK)
def test_files_go_both_ways_and_need_no_stepwell(name, tmp_path):
    ours, stock = getattr(stepwell.sb3, name), STOCK[name]

    def envs():
        return vec_env.DummyVecEnv(tasks(2, BOX, CHOICES[0]))

    learn(build(ours, envs(), rollouts="workers")).save(tmp_path / "ours")
    script = (
        f"import sys; sys.modules['stepwell'] = None; from {stock.__module__} import {name}\n"
        f"{name}.load('ours').save('theirs')"
    )
    run_python("-W", "error::UserWarning", "-c", script, cwd=tmp_path)

    def run(kind):
        model = kind.load(tmp_path / ("theirs" if kind is ours else "ours"), envs(), device="cpu")
        model.set_logger(build(stock, envs()).logger)
        return learn(model)

    assert assert_same_run(name, run).update_route == "fused"


def test_a_copy_of_a_model_learns_apart_from_it():
    model = learn(build(PPO), 1)
    before, other = outcome(model), copy.deepcopy(model)
    learn(other, 1)
    assert_close(outcome(model)["weights"], before["weights"], rtol=0, atol=0)
    assert other.update_route == "fused"
    assert not torch.equal(other.policy.log_std, model.policy.log_std)


def test_the_bits_are_the_same_on_any_number_of_cores(monkeypatch):
    def run(cores):
        monkeypatch.setattr(stepwell, "usable_cores", lambda: cores)
        model = build(PPO, batch_size=40, policy_kwargs={"net_arch": [150, 150]})
        torch.set_num_threads(cores)  # torch's own initialisation depends on that.
        results = outcome(learn(model))
        torch.set_num_threads(1)
        return results

    assert_close(run(3), run(1), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["PPO", "A2C"])
@pytest.mark.parametrize("space", [NARROW, *CHOICES], ids=str)
@pytest.mark.parametrize("fault", ["observation", "reward"])
def test_a_nan_raises_as_in_sb3(name, space, fault):
    hooks = {"pay": lambda env: np.nan if env.episode == 8 else 1}
    if fault == "observation":
        hooks = {"observe": lambda env: np.full(3, np.nan if env.episode == 8 else 1)}
    messages = []
    for kind in getattr(stepwell.sb3, name), STOCK[name]:
        model = build(kind, vec_env.DummyVecEnv(tasks(2, BOX, space, **hooks)))
        with np.errstate(all="ignore"), pytest.raises(ValueError, match="invalid values") as caught:
            learn(model, 4)
        messages.append((str(caught.value).partition("tensor(")[0], model.num_timesteps))
    assert messages[0] == messages[1]


def test_an_observation_outside_a_discrete_space_raises_as_in_sb3():
    envs = vec_env.DummyVecEnv(tasks(2, spaces.Discrete(3), observe=lambda env: env.t + 1))
    with pytest.raises(RuntimeError, match="Class values must be smaller"):
        learn(build(PPO, envs))


def test_an_action_that_a_bias_of_minus_infinity_forbids_is_handled_alike():
    def run(kind):
        model = build(kind, vec_env.DummyVecEnv(tasks(2, BOX, CHOICES[0])), ent_coef=0.1)
        model.policy.action_net.bias.data[0] = -np.inf
        return learn(model)

    assert_same_run("PPO", run)


@pytest.mark.parametrize("place", ["rollout", "update"])
def test_ctrl_c_is_answered_and_leaves_a_model_that_is_saved_and_goes_on(place, tmp_path, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # Ignored in the background.
    request.addfinalizer(partial(signal.signal, signal.SIGINT, before))

    def interrupt_soon(*_):
        timers.append(threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]))
        timers[-1].start()
        return 0.2

    timers, envs = [], vec_env.VecNormalize(vec_env.DummyVecEnv([lambda: gym.make("CartPole-v1")]))
    long = (
        {"n_steps": 10**7}
        if place == "rollout"
        else {"n_epochs": 10**9, "clip_range": interrupt_soon}
    )
    model = build(PPO, envs, **long)
    if place == "rollout":
        interrupt_soon()
    with pytest.raises(KeyboardInterrupt):
        learn(model)
    timers[0].join()
    assert "step_wait" not in vars(envs)
    steps = {it["step"].item() for it in model.policy.optimizer.state.values()}
    assert len(steps) == (place == "update")
    model.save(tmp_path / "model", exclude=["clip_range"])
    loaded = PPO.load(tmp_path / "model", envs, n_steps=STEPS, n_epochs=1, clip_range=0.2)
    assert learn(loaded, 1, reset_num_timesteps=False)._n_updates == model._n_updates + 1


def predictions(model, observations, **keywords):
    torch.manual_seed(0)
    modes = itertools.product(observations, [False, True])
    results = [model.predict(obs, "state", None, mode, **keywords) for obs, mode in modes]
    return results, torch.get_rng_state(), model.policy.training


@pytest.mark.parametrize("observation_space", [*OBSERVATIONS, IMAGE], ids=str)
@pytest.mark.parametrize("action_space", [*CHOICES, *BOXES[:2], "gSDE"], ids=str)
def test_predict_gives_sb3s_actions(observation_space, action_space, monkeypatch):
    chosen = {"use_sde": True} if action_space == "gSDE" else {}
    factories = tasks(3, observation_space, NARROW if chosen else action_space)
    ours, stock = (
        build(it, vec_env.DummyVecEnv(factories), **chosen) for it in (PPO, STOCK["PPO"])
    )
    usual = [ours.env.reset(), ours.observation_space.sample()]
    odd = [observation_space.sample()]  # An image has its channels last.
    odd += [] if isinstance(odd[0], dict) or odd[0].ndim == 3 else [odd[0].tolist()]
    assert_close(predictions(ours, odd), predictions(stock, odd))
    expected = predictions(stock, usual)
    monkeypatch.setattr(torch.nn.functional, "linear", None)
    assert_close(predictions(ours, usual), expected)


@pytest.mark.parametrize("action_space", CHOICES, ids=str)
def test_predict_obeys_masks(action_space):
    factories = tasks(3, BOX, action_space)
    kinds = stepwell.sb3.MaskablePPO, STOCK["MaskablePPO"]
    ours, stock = (build(it, vec_env.DummyVecEnv(factories)) for it in kinds)
    obs, masks = ours.env.reset(), np.stack(ours.env.env_method("action_masks"))
    for given_obs, allowed in (obs, masks), (obs[0], masks[0]), (obs, torch.tensor(masks)):
        each = [predictions(it, [given_obs], action_masks=allowed) for it in (ours, stock)]
        assert_close(*each)


@pytest.mark.parametrize("obs", [np.zeros(4), (np.zeros(3), {}), np.full(3, np.nan), {"a": 1}])
def test_predict_has_sb3s_errors(obs):
    errors = []
    for kind in PPO, STOCK["PPO"]:
        with pytest.raises((ValueError, AssertionError)) as caught:
            build(kind).predict(obs)
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]
