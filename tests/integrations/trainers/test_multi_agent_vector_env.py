"""`MultiAgentVectorEnv` and `Pool` with real PettingZoo."""

import copy
import warnings

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

pytest.importorskip("mpe2")

with warnings.catch_warnings(action="ignore"):
    from mpe2 import simple_speaker_listener_v4, simple_spread_v4
    from pettingzoo.test.example_envs import generated_agents_parallel_v0
    from pettingzoo.utils import BaseParallelWrapper

from stepwell import AsyncVectorEnv, MultiAgentVectorEnv, Pool, evaluate
from tests.support.compare import assert_identical
from tests.support.envs import Counter, break_down, counters, when
from tests.support.faults import kill, once
from tests.support.relay import Relay, relays

ENVS = {
    "relay": Relay,
    "spread": lambda: simple_spread_v4.parallel_env(max_cycles=6),
    "speaker": lambda: simple_speaker_listener_v4.parallel_env(max_cycles=6),
}


def row_of(batch, row):
    return {key: part[row] for key, part in batch.items()} if type(batch) is dict else batch[row]


def is_zero(value):
    return not any(np.any(part) for part in (value.values() if type(value) is dict else [value]))


def assert_row(actual, expected, row):
    """Agents that the plain environment names have its values, and the others zeros."""
    assert expected.keys() <= actual.keys()
    for agent, batch in actual.items():
        if agent not in expected:
            assert is_zero(row_of(batch, row))
        elif type(expected[agent]) in (dict, np.ndarray):
            assert_identical(row_of(batch, row), expected[agent])
        else:
            assert batch[row] == expected[agent]


@pytest.mark.parametrize("name", ENVS)
def test_trajectories_equal_a_plain_loop(name, mode, transport):
    plain = [ENVS[name]() for _ in range(3)]
    with MultiAgentVectorEnv([ENVS[name]] * 3, autoreset_mode=mode, **transport) as envs:
        assert envs.possible_agents == list(plain[0].possible_agents)
        obs, _ = envs.reset(seed=5)
        assert obs in envs.observation_space
        for row, env in enumerate(plain):
            assert_row(obs, env.reset(seed=5 + row)[0], row)
        envs.action_space.seed(0)
        for number in range(20):
            if number == 2:  # Staggers the episodes.
                obs, _ = envs.reset(options={"reset_mask": np.arange(3) == 1})
                assert_row(obs, plain[1].reset()[0], 1)
            actions = envs.action_space.sample()
            *results, infos = envs.step(actions)
            for row, env in enumerate(plain):
                if not env.agents:
                    expected = [env.reset()[0], {}, {}, {}]
                else:
                    expected = list(env.step({a: actions[a][row] for a in env.agents}))[:4]
                assert envs.episode_ended[row] == (not env.agents)
                if not env.agents and mode is AutoresetMode.SAME_STEP:
                    assert_identical(infos["final_obs"][row], expected[0])
                    expected[0] = env.reset()[0]
                for actual, own in zip(results, expected, strict=True):
                    assert_row(actual, own, row)
                assert [a for a, mask in envs.agent_mask.items() if mask[row]] == env.agents
            if mode is AutoresetMode.DISABLED and (ended := envs.episode_ended).any():
                obs, _ = envs.reset(options={"reset_mask": ended})
                for row in np.flatnonzero(ended):
                    assert_row(obs, plain[row].reset()[0], row)


@pytest.mark.parametrize("autoreset_mode", ["NextStep", "SameStep"])
def test_agents_that_are_made_up_on_the_way(autoreset_mode, transport):
    def make_env():
        return generated_agents_parallel_v0.parallel_env(max_cycles=40)

    plain, seen = [make_env(), make_env()], set()
    with Pool([make_env] * 2, autoreset_mode=autoreset_mode, **transport) as pool:
        assert pool.possible_agents == ()
        for row, result in enumerate(pool.reset(seed=1).by_env()):
            assert_identical(dict(sorted(result.obs.items())), plain[row].reset(seed=1 + row)[0])
        for number in range(41):
            if number == 40:  # The example never counts its steps.
                pool.set_attr("num_steps", 40)
                plain[0].num_steps = plain[1].num_steps = 40
            batch = pool.step({agent: np.zeros(2, int) for agent in pool.agent_mask()})
            for row, result in enumerate(batch.by_env()):
                obs, *expected, _ = plain[row].step(dict.fromkeys(plain[row].agents, 0))
                assert_identical(result.infos.get("final_obs", result.obs), obs)
                for actual, own in zip(result[1:4], expected, strict=True):
                    assert actual.items() >= own.items()
                seen.update(obs)
        assert batch.ended.all()
        assert len(seen) > 12
        with pytest.raises(ValueError, match="'nobody', whom no environment has had"):
            pool.step({"nobody": [0, 0]})


def idle(pool):
    return {agent: 0 * batch for agent, batch in pool.action_space.sample().items()}


def test_the_mask_follows_the_agents_and_last_rewards_arrive_once(transport):
    with Pool(relays(1), record_episodes=True, **transport) as pool:
        batches = [pool.reset(), *[pool.step(idle(pool)) for _ in range(8)]]

    def over_time(field, agent):
        return [int(getattr(batch, field)[agent][0]) for batch in batches]

    assert over_time("agent_mask", "b") == [1, 1, 0, 0, 0, 1, 1, 0, 1]
    assert over_time("agent_mask", "c") == [0, 0, 0, 1, 1, 1, 1, 0, 0]
    assert over_time("observed", "b") == [1, 1, 1, 0, 0, 1, 1, 1, 1]
    assert over_time("valid", "b") == [0, 1, 1, 0, 0, 0, 1, 1, 0]
    assert over_time("rewards", "b") == [0, 1, 2, 0, 0, 0, 6, 7, 0]
    assert over_time("terminated", "b") == [0, 0, 1, 0, 0, 0, 0, 0, 0]
    assert over_time("truncated", "b") == [int(batch.ended[0]) for batch in batches]
    episode = batches[7].info_list[0]["episode"]
    assert (episode["r"], episode["l"]) == ({"a": 28, "b": 16, "c": 22}, 7)
    assert batches[7].infos["episode"]["r"]["b"].tolist() == [16]
    assert (batches[1].infos["a"]["t"].tolist(), batches[1].infos["b"]) == ([1], {})


@pytest.mark.parametrize("per_env", [False, True])
def test_a_missing_or_unknown_agent_changes_nothing(per_env, transport):
    def form(actions):
        return [row_of(actions, row) for row in range(3)] if per_env else actions

    with MultiAgentVectorEnv(relays(), **transport) as envs:
        envs.reset()
        actions = idle(envs.pool)
        with pytest.raises(ValueError, match="environment 0 needs an action for 'b'"):
            envs.step(form({"a": actions["a"], "c": actions["c"]}))
        with pytest.raises(ValueError, match="an action for 'z', but the agents are"):
            envs.step(form({**actions, "z": actions["a"]}))
        with pytest.raises(ValueError, match=r"actions\['b'\] has shape"):
            envs.step(form({**actions, "b": actions["a"]}))
        with pytest.raises(ValueError, match="a dict by agent"):
            envs.step(actions["a"])
        envs.step(form({"a": actions["a"], "b": actions["b"]}))
        assert envs.state().tolist() == [[0, 1], [1, 1], [2, 1]]


def test_each_agent_has_its_own_vector_of_rewards(mode, transport):
    env_fns = relays(objectives={"a": 2, "b": 3, "c": 1})
    with Pool(env_fns, vector_rewards=True, autoreset_mode=mode, **transport) as pool:
        pool.reset()
        rewards = [pool.step(idle(pool)).rewards for _ in range(7)][-1]
        assert pool.reward_space["b"].shape == (3,)
    assert_identical(rewards, {a: np.full((3, n), 7, np.int32) for a, n in zip("abc", (2, 3, 1))})  # noqa: B905
    with Pool(env_fns, **transport) as pool:
        pool.reset()
        with pytest.raises(ValueError, match="vector_rewards=True"):
            pool.step(idle(pool))


def test_action_masks_and_settings(transport):
    with MultiAgentVectorEnv(relays(2), prefetch=1, **transport) as envs:
        envs.set_attr("goal", [4, 5])
        envs.reset()
        obs, *_, infos = [envs.step(idle(envs.pool)) for _ in range(11)][-1]
        assert obs["a"][:, 1].tolist() == [4, 5]
        assert_identical(envs.action_masks(obs, infos), {"c": np.array([[1, 0, 1]] * 2, bool)})


@pytest.mark.parametrize("hook", [break_down, kill])
def test_a_failure_truncates_the_agents_that_were_in_the_episode(hook, mode, tmp_path):
    env_fns = relays(2, on_step=when(once(tmp_path / "done", hook), index=1, t=3))
    with Pool(env_fns, on_failure="restart", autoreset_mode=mode) as pool:
        pool.reset()
        batch = [pool.step(idle(pool)) for _ in range(3)][-1]
    assert row_of(batch.truncated, 1) == {"a": True, "b": False, "c": False}
    assert is_zero(row_of(batch.valid, 1))
    assert is_zero(row_of(batch.rewards, 1))
    assert batch.ended.tolist() == batch.infos["_env_failure"].tolist() == [False, True]
    assert batch.agent_mask["a"].tolist() == [True, mode is AutoresetMode.SAME_STEP]


def test_evaluate_gives_returns_by_agent():
    def policy(obs, env_ids, episode_start):
        return dict.fromkeys(obs, 0 * env_ids)

    result = evaluate(policy, lambda: Relay(alike=True), 3, num_envs=2, workers=0)
    assert (result.returns["b"].tolist(), result.lengths.tolist()) == ([16] * 3, [7] * 3)


def test_the_wrong_kind_of_environment_is_refused(transport):
    with pytest.raises(TypeError, match=r"use stepwell\.MultiAgentVectorEnv"):
        AsyncVectorEnv(relays(), **transport)
    with pytest.raises(TypeError, match=r"use stepwell\.AsyncVectorEnv"):
        MultiAgentVectorEnv(counters(), **transport)
    with pytest.raises(RuntimeError, match="possible_agents differ: environment 1"):
        MultiAgentVectorEnv([Relay, ENVS["spread"]], **transport)


def test_agents_as_rows_never_join_two_lives(mode):
    with MultiAgentVectorEnv(relays(2, alike=True), autoreset_mode=mode, workers=0) as envs:
        view = envs.agents_as_rows()
        assert view.reset(seed=0)[0][:, 0].tolist() == [1, 1, 0] * 2
        steps = [copy.deepcopy(view.step(np.array([0, 0, 0, 0, 1, 0]))) for _ in range(8)]
    obs, rewards, terminated, truncated = (np.array([s[i] for s in steps]) for i in range(4))
    assert obs[:, 4, 0].tolist() == [2, 0, 0, 0, 6, 7, 1, 2]
    assert rewards[:, 4].tolist() == [2, 3, 0, 0, 0, 7, 8, 2]
    assert terminated[:, 4].tolist() == [0, 1, 0, 0, 1, 0, 0, 0]
    assert truncated[6].all()
    assert [steps[at][4]["final_obs"][4][0] for at in (1, 6)] == [3, 8]


def test_agents_that_differ_cannot_be_rows():
    with MultiAgentVectorEnv(relays(), workers=0) as envs, pytest.raises(ValueError, match="'b'"):
        envs.agents_as_rows()


@pytest.mark.needs(package="stable_baselines3")
def test_sb3_trains_a_shared_policy():
    import stable_baselines3 as sb3

    from stepwell.sb3 import Sb3VecEnvWrapper

    with MultiAgentVectorEnv(relays(alike=True)) as envs:
        rows = Sb3VecEnvWrapper(envs.agents_as_rows())
        model = sb3.PPO("MlpPolicy", rows, n_steps=64, n_epochs=1, device="cpu").learn(64)
    assert {episode["l"] for episode in model.ep_info_buffer} == {2, 4, 7}


def test_agents_as_rows_keep_their_infos_and_statistics(mode):
    options = {"autoreset_mode": mode, "record_episodes": True, "workers": 0}
    with MultiAgentVectorEnv(relays(1, alike=True), **options) as envs:
        view = envs.agents_as_rows()
        view.reset()
        infos = [view.step(np.zeros(3, int))[4] for _ in range(7)]
    assert (infos[0]["t"][0], infos[0]["_t"].tolist()) == (1, [True, False, False])
    assert infos[6]["final_info"]["t"][0] == 7
    assert infos[6]["episode"]["r"].tolist() == [28, 16, 22]


def test_what_else_pettingzoo_allows():
    class Extras(BaseParallelWrapper):
        scale = 1

        def reset(self, seed=None, options=None):
            obs, _ = self.env.reset(seed=seed)
            return {**obs, "common": self.scale}, {"a": {"action_mask": [1, 0, 1]}}

    with MultiAgentVectorEnv([lambda: BaseParallelWrapper(Extras(Relay()))], workers=0) as envs:
        envs.set_attr("scale", 5)
        obs, infos = envs.reset()
        assert infos["common"]["obs"].tolist() == [5]
        assert envs.action_masks(obs, infos)["a"].tolist() == [[True, False, True]]


def test_a_helper_with_rllibs_name_does_not_make_an_environment_multi_agent():
    class Helpful(Counter):
        def get_observation_space(self):
            return self.observation_space

    with Pool([Helpful], workers=0) as pool:
        assert pool.possible_agents is None
