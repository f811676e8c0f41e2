"""Real RLlib, on both of its API stacks."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

pytest.importorskip("ray.rllib")

import ray
from mpe2 import simple_speaker_listener_v4, simple_spread_v4
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env import BaseEnv, MultiAgentEnv
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.policy.policy import PolicySpec

import stepwell
from stepwell import Pool
from stepwell.rllib import PoolBaseEnv, configure
from tests.support.compare import assert_identical
from tests.support.envs import Counter, T, break_down, counters, wait_for, when
from tests.support.faults import once
from tests.support.relay import relays
from tests.support.stateful import pendulum

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.may_hold, pytest.mark.timeout(300)]


@pytest.fixture(scope="module")
def _ray():
    ray.init(num_cpus=4, include_dashboard=False)
    yield
    ray.shutdown()


class Turns(MultiAgentEnv):
    """Two players move in turn for four moves. A move pays the other player 1."""

    def __init__(self):
        self.possible_agents = self.agents = [0, 1]
        self.observation_spaces = dict.fromkeys(self.agents, spaces.Box(0, 9, (1,)))
        self.action_spaces = dict.fromkeys(self.agents, spaces.Discrete(2))
        super().__init__()

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {0: np.zeros(1, "f")}, {}

    def step(self, actions):
        assert list(actions) == [self.t % 2]
        self.t += 1
        obs = {self.t % 2: np.full(1, self.t, "f")}
        return obs, {0: 0.5, self.t % 2: 1}, {"__all__": self.t == 4}, {"__all__": False}, {}


def test_a_pool_follows_rllibs_rules_for_who_acts(transport):
    with Pool([Turns] * 2, **transport) as pool:
        batches = [pool.reset(), *[pool.step({0: [0, 0], 1: [0, 0]}) for _ in range(5)]]
    assert [batch.agent_mask[0][0] for batch in batches] == [1, 0, 1, 0, 0, 1]
    assert [batch.agent_mask[1][0] for batch in batches] == [0, 1, 0, 1, 0, 0]
    assert [batch.rewards[0][0] for batch in batches] == [0, 0.5, 1, 0.5, 1, 0]
    assert [batch.terminated[1][0] for batch in batches] == [0, 0, 0, 0, 1, 0]


def poll_all(env, count):
    merged = [{} for _ in range(6)]
    while len(merged[0]) < count:
        for into, nested in zip(merged, env.poll(), strict=True):
            into.update(nested)
    return merged


def test_a_base_env_with_one_agent(transport):
    with PoolBaseEnv(counters(2, length=1), record_episodes=True, **transport) as env:
        assert isinstance(env, BaseEnv)
        assert "pool" not in vars(env)
        env.reset(seed=3)
        assert poll_all(env, 2)[2] == {i: {"agent0": False, "__all__": False} for i in range(2)}
        assert [each.seeds for each in env.get_sub_environments()] == [[3], [4]]
        env.send_actions({1: {"agent0": 2}})
        obs, rewards, terminated, _, infos, _ = env.poll()
        assert (obs[1]["agent0"].tolist(), rewards) == ([1, 0, 1], {1: {"agent0": 1}})
        assert terminated == {1: {"agent0": True, "__all__": True}}
        assert infos[1]["agent0"]["episode"]["l"] == 1
        assert env.poll() == ({},) * 6
        with pytest.raises(ValueError, match="call try_reset"):
            env.send_actions({1: {"agent0": 2}})
        with pytest.raises(ValueError, match="needs an action for 'agent0'"):
            env.send_actions({0: {"bob": 2}})
        assert env.try_reset(1, seed=9) == ("async_reset_return",) * 2
        assert env.poll()[0][1]["agent0"].tolist() == [1, 1, 0]
        assert env.get_sub_environments(as_dict=True)[1].seeds == [4, 9]
        env.try_restart(1)
        assert env.poll()[0][1]["agent0"].tolist() == [1, 0, 0]
        assert env.try_render(1)[0, 0, 0] == 1


def test_sub_environments_can_be_used_while_they_step():
    with PoolBaseEnv(counters(2), workers=2) as env:
        poll_all(env, 2)
        env.send_actions({0: {"agent0": 0}, 1: {"agent0": 0}})
        assert [each.run(lambda env: env.t) for each in env.get_sub_environments()] == [1, 1]
        assert [obs["agent0"][T] for obs in env.poll()[0].values()] == [1, 1]


def test_poll_does_not_wait_for_a_slow_environment(tmp_path):
    env_fns = counters(2, on_reset=when(wait_for(tmp_path / "go"), index=0))
    with PoolBaseEnv(env_fns, workers=2) as env:
        assert list(env.poll()[0]) == [1]
        (tmp_path / "go").touch()
        assert list(env.poll()[0]) == [0]


def test_a_failure_takes_the_place_of_the_observation(tmp_path):
    env_fns = counters(1, on_step=once(tmp_path / "done", break_down))
    with PoolBaseEnv(env_fns, on_failure="restart", workers=0) as env:
        env.poll()
        env.send_actions({0: {"agent0": 0}})
        obs, _, terminated, *_ = env.poll()
        assert "gearbox" in str(obs[0])
        assert terminated[0]["__all__"]
        env.try_reset(0)
        assert env.poll()[0][0]["agent0"][T] == 0


def test_a_reward_is_held_until_its_agent_observes():
    with PoolBaseEnv([Turns], workers=0) as env:
        rewards = []
        for _ in range(5):
            obs, reward, terminated, *_ = env.poll()
            rewards.append(reward[0])
            if not terminated[0]["__all__"]:
                env.send_actions({0: dict.fromkeys(obs[0], 0)})
    assert rewards == [{0: 0}, {1: 1}, {0: 1.5}, {1: 1}, {0: 1.5, 1: 0}]


@pytest.mark.parametrize("env_fns", [counters(2), relays(2)], ids=["single", "multi"])
def test_the_validation_helpers(env_fns):
    with PoolBaseEnv(env_fns, workers=0) as env:
        assert env.observation_space_contains(env.poll()[0])
        assert env.observation_space_contains(env.observation_space_sample())
        actions = env.action_space_sample()
        assert [set(own) for own in actions.values()] == [env.get_agent_ids()] * 2
        assert env.action_space_contains(actions)
        agent = min(env.get_agent_ids())
        assert list(env.action_space_sample([agent])[1]) == [agent]
        for wrong in ({2: {agent: 0}}, {0: {"bob": 0}}, {0: {agent: 99}}, {0: 0}):
            assert not env.action_space_contains(wrong)


def small_ppo(runners):
    return (
        PPOConfig()
        .env_runners(num_env_runners=runners, num_envs_per_env_runner=4)
        .training(train_batch_size=256, minibatch_size=64, num_epochs=1)
        .debugging(seed=0)
    )


def by_agent(config, policies):
    return config.multi_agent(policies=policies, policy_mapping_fn=lambda agent, *_, **__: agent)


def train(config):
    algorithm = config.build_algo()
    try:
        return [algorithm.train() for _ in range(2)][-1]["env_runners"]
    finally:
        algorithm.stop()


@pytest.mark.usefixtures("_ray")
@pytest.mark.parametrize("multi_agent", [False, True])
def test_ppo_trains_on_the_old_stack(multi_agent):
    make_env = partial(simple_speaker_listener_v4.parallel_env, max_cycles=5)
    env_fns = [make_env] * 4 if multi_agent else counters(length=5)
    ray.tune.register_env("pool", lambda _: PoolBaseEnv(env_fns, workers=2))
    config = small_ppo(0).environment("pool")
    config.api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
    if multi_agent:
        env = make_env()
        own = {a: (env.observation_space(a), env.action_space(a)) for a in env.possible_agents}
        by_agent(config, {agent: PolicySpec(None, *pair) for agent, pair in own.items()})
    assert train(config)["episode_len_mean"] == 5


@pytest.mark.usefixtures("_ray")
@pytest.mark.parametrize("runners", [0, 1])
def test_ppo_gets_the_same_returns_as_on_rllibs_own_vector_env(runners):
    own = train(small_ppo(runners).environment("CartPole-v1"))
    ours = train(configure(small_ppo(runners), partial(gym.make, "CartPole-v1")))
    assert ours["episode_return_mean"] == own["episode_return_mean"] > 8


@pytest.mark.usefixtures("_ray")
@pytest.mark.parametrize("runners", [0, 1])
def test_ppo_trains_several_agents_on_the_new_stack(runners):
    config = by_agent(small_ppo(runners), {"agent_0", "agent_1", "agent_2"})
    result = train(configure(config, partial(simple_spread_v4.parallel_env, max_cycles=5)))
    assert result["episode_len_mean"] == 5
    assert result["agent_episode_returns_mean"]["agent_2"] < 0


def sampled(config):
    runner = config.env_runner_cls(config=config)
    try:
        return runner.sample(num_timesteps=60, random_actions=True)
    finally:
        runner.stop()


def test_episodes_are_whole_whatever_the_options_say():
    episodes = sampled(configure(small_ppo(0), Counter, copy=False))
    finished = [
        episode.get_observations()[:, T].tolist() for episode in episodes if episode.is_done
    ]
    assert finished == [[0, 1, 2, 3]] * 20


def test_agents_that_take_turns_get_their_own_episodes():
    config = small_ppo(0).multi_agent(policies={"p"}, policy_mapping_fn=lambda *_, **__: "p")
    finished = [episode for episode in sampled(configure(config, Turns)) if episode.is_done]
    assert len(finished) > 10
    assert {episode.agent_episodes[0].get_return() for episode in finished} == {3}


def test_runners_share_the_cores_and_no_seeds():
    config, seeds = configure(small_ppo(64), Counter), []
    for index in (1, 2):
        runner = config.env_runner_cls(config=config, worker_index=index)
        runner.sample(num_timesteps=4, random_actions=True)
        pool = runner.env.unwrapped.pool
        assert set(pool.worker_of) == {0}
        seeds += [own[0] for own in pool.get_attr("seeds")]
        runner.stop()
    assert len(set(seeds)) == 8


def test_a_config_of_the_wrong_kind_is_explained():
    with pytest.raises(TypeError, match=r"call config\.multi_agent"):
        sampled(configure(small_ppo(0), Turns))
    with pytest.raises(ValueError, match="NextStep"):
        configure(small_ppo(0), Counter, autoreset_mode="SameStep")


class Configured(Counter):
    """Takes its config as RLlib's own examples do."""

    def __init__(self, config=None):
        super().__init__(config.worker_index, config.get("length", 3))


def in_runner(config, question):
    runner = config.env_runner_cls(config=config, worker_index=2)
    try:
        return question(runner.env.unwrapped)
    finally:
        runner.stop()


@pytest.mark.parametrize(
    "env_fn",
    [Configured, lambda settings: Configured(settings), lambda s, /: Configured(s)],
    ids=["optional", "required", "positional"],
)
def test_a_factory_that_takes_env_config_gets_it_as_in_rllib(env_fn):
    def settings(envs):
        return [(env.unwrapped.index, env.unwrapped.length) for env in envs.envs]

    config = small_ppo(0).environment(env_config={"length": 5})
    config.evaluation(evaluation_config={"env_config": {"length": 8}})
    own = config.copy(copy_frozen=False).environment(Configured)
    own.env_runners(env_runner_cls=SingleAgentEnvRunner)
    configure(config, env_fn, context="fork")
    assert in_runner(config, settings) == in_runner(own, settings) == [(2, 5)] * 4
    assert in_runner(config.get_evaluation_config_object(), settings) == [(2, 8)] * 4


def test_a_multi_agent_factory_gets_env_config():
    def build(env_config):
        env = Turns()
        env.colour = env_config["colour"]
        return env

    config = small_ppo(0).multi_agent(policies={"p"}, policy_mapping_fn=lambda *_, **__: "p")
    configure(config.environment(env_config={"colour": "red"}), build, workers=0)
    assert in_runner(config, lambda envs: envs.get_attr("colour")) == ("red",) * 4


def test_other_parameters_keep_their_values_and_a_lost_env_config_is_refused():
    def lengths(env_fn, **env_config):
        config = configure(small_ppo(0).environment(env_config=env_config), env_fn, workers=0)
        return set(in_runner(config, lambda envs: envs.get_attr("length")))

    def with_default(config={"length": 6}):  # noqa: B006
        return Counter(length=config["length"])

    assert (lengths(Counter), lengths(with_default)) == ({3}, {6})
    assert lengths(with_default, length=7) == {7}
    with pytest.raises(TypeError, match="env_config can't reach the environments"):
        lengths(partial(with_default, config={"length": 4}), length=7)


def test_a_callback_can_use_envs_as_in_rllib():
    def lengths_seen(config):
        seen = []

        def on_episode_step(*, env, env_index, **_):
            seen.append((env_index, env.unwrapped.envs[env_index].unwrapped.t))

        sampled(config.callbacks(on_episode_step=on_episode_step))
        return seen

    own = small_ppo(0).environment(lambda config: Counter())
    own.env_runners(env_runner_cls=SingleAgentEnvRunner)
    assert lengths_seen(configure(small_ppo(0), Counter, context="fork")) == lengths_seen(own) != []


def test_a_base_env_goes_on_from_a_state_dict():
    envs, other = (PoolBaseEnv([pendulum] * 2, workers=0, journal=True) for _ in range(2))
    envs.reset(seed=0)
    obs = envs.poll()[0]
    actions = {env_id: dict.fromkeys(own, np.ones(1, np.float32)) for env_id, own in obs.items()}
    envs.send_actions(actions)
    obs = envs.poll()[0]
    stepwell.load_state_dict(other, stepwell.state_dict(envs))
    assert_identical(other.poll()[0], obs)
    for each in envs, other:
        each.send_actions(actions)
    assert_identical(other.poll()[:4], envs.poll()[:4])
    envs.stop()
    other.stop()
