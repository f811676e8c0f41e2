"""`Sb3VecEnvWrapper` over a small torch simulator, and over Gymnasium's vector environments."""

import copy
import sys
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

pytest.importorskip("stable_baselines3")

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import stepwell
from stepwell.sb3 import Sb3VecEnvWrapper
from tests.support.compare import assert_identical
from tests.support.envs import counters, noop, staggered

UNBOUNDED = spaces.Box(-np.inf, np.inf, (1,))
ACTIONS = np.zeros((4, 1))


class Rig:
    """Like Isaac Lab, reuses every buffer and resets within its step. Row `i` observes `[i, t]`
    and ends at `t == 2 + i`: even rows terminate, and odd ones time out."""

    num_envs = 4

    def __init__(self, device="cpu", action_space=UNBOUNDED, keeps_final_obs=True):
        self.device = device
        if keeps_final_obs:
            self.cfg = SimpleNamespace(compute_final_obs=True)
        group = spaces.Box(-np.inf, np.inf, (2,))
        self.single_observation_space = spaces.Dict(policy=group, critic=group)
        self.single_action_space = action_space
        self.index = torch.arange(4, device=device)
        self.state = torch.stack([self.index, 0 * self.index], 1).float()
        self.rewards = torch.zeros(4, device=device)
        self.flags = torch.zeros((2, 4), dtype=torch.bool, device=device)
        self.extras = {"scale": 0.5, "nested": {"height": self.state[:, 0]}}

    def observe(self):
        return {"policy": self.state, "critic": -self.state}

    def reset(self, seed=None, options=None):
        self.state[:, 1], self.given = 0, (seed, options)
        return self.observe(), self.extras

    def step(self, actions):
        assert actions.device == self.state.device
        self.actions = actions
        self.state[:, 1] += 1
        self.rewards[:] = self.state[:, 1]
        ended = self.state[:, 1] >= 2 + self.index
        self.flags[:] = torch.stack([ended & (self.index % 2 == 0), ended & (self.index % 2 == 1)])
        if ended.any():
            self.extras["log"] = {"falls": ended.sum()}
            if hasattr(self, "cfg") and self.cfg.compute_final_obs:
                self.extras["final_obs"] = copy.deepcopy(self.observe())
            self.state[ended, 1] = 0
        return self.observe(), self.rewards, self.flags[0], self.flags[1], self.extras


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.needs_hardware)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


def run(envs, steps, actions=ACTIONS):
    envs.reset()
    return [envs.step(actions) for _ in range(steps)]


def test_results_are_sb3s_and_never_alias_the_simulator(device):
    rig = Rig(device)
    with Sb3VecEnvWrapper(rig) as envs:
        first, second, third = run(envs, 3)
    assert [step[0][:, 1].tolist() for step in (first, second)] == [[1] * 4, [0, 2, 2, 2]]
    assert (first[1].tolist(), first[2].tolist(), first[3]) == ([1] * 4, [False] * 4, [{}] * 4)
    assert len(set(map(id, first[3]))) == 4
    for row, (_, _, dones, infos) in enumerate([second, third]):
        assert np.flatnonzero(dones).tolist() == [row]
        assert infos[row].pop("terminal_observation").tolist() == [row, 2 + row]
        episode = {"r": [3, 6][row], "l": 2 + row}
        assert infos[row] == {"episode": episode, "TimeLimit.truncated": row == 1}


def test_full_infos_hold_the_extras_and_the_log(device):
    ended, running, *_ = run(Sb3VecEnvWrapper(Rig(device), fast_variant=False), 2)[-1][3]
    assert ended["episode"] == {"falls": 1, "r": 3, "l": 2}
    assert running == {
        "scale": 0.5,
        "nested": {"height": 1},
        "episode": None,
        "terminal_observation": None,
        "TimeLimit.truncated": False,
    }


def test_running_totals_are_cleared_by_a_reset():
    envs = Sb3VecEnvWrapper(Rig())
    run(envs, 3)
    assert envs.get_episode_rewards() == [1, 0, 6, 6]
    assert envs.get_episode_lengths() == [1, 0, 3, 3]
    envs.reset()
    assert envs.get_episode_rewards() == envs.get_episode_lengths() == [0] * 4


@pytest.mark.parametrize("has_the_setting", [True, False])
def test_a_lost_last_observation_gives_way_to_the_one_before_it(has_the_setting):
    rig = Rig(keeps_final_obs=has_the_setting)
    if has_the_setting:
        rig.cfg.compute_final_obs = False
    envs, last = Sb3VecEnvWrapper(rig), []
    obs = envs.reset()
    for _ in range(4):
        obs[:] = -1  # As a trainer that normalises in place does.
        obs, _, dones, infos = envs.step(ACTIONS)
        last += [infos[row]["terminal_observation"].tolist() for row in np.flatnonzero(dones)]
    assert last == [[0, 1], [1, 2], [0, 1], [2, 3]]


def test_a_task_that_stacks_frames_as_it_observes_sees_each_once():
    class Stacking(Rig):
        frames = (0, 0, 0)

        def observe(self):
            self.frames = (*self.frames[1:], int(self.state[3, 1]))
            return super().observe()

    rig = Stacking()
    rig.cfg.compute_final_obs = False
    run(Sb3VecEnvWrapper(rig), 3)
    assert (rig.frames, rig.cfg.compute_final_obs) == ((1, 2, 3), False)


@pytest.mark.parametrize(
    ("own_wrapper", "bound"),
    [
        (None, 100),
        (lambda env, fast_variant=True: None, 100),
        (lambda env, fast_variant=True, action_bounds=(-1.0, 1.0): None, 1),
    ],
    ids=["before isaaclab_rl", "before action_bounds", "with action_bounds"],
)
def test_actions_have_the_bounds_of_isaac_labs_own_wrapper(own_wrapper, bound, monkeypatch):
    module = own_wrapper and SimpleNamespace(Sb3VecEnvWrapper=own_wrapper)
    monkeypatch.setitem(sys.modules, "isaaclab_rl.sb3", module)
    assert Sb3VecEnvWrapper(DirectRLEnv()).action_space == spaces.Box(-bound, bound, (1,))
    assert Sb3VecEnvWrapper(Rig(keeps_final_obs=False)).action_space == spaces.Box(-1, 1, (1,))


def test_observation_groups():
    assert run(Sb3VecEnvWrapper(Rig(), obs_group="critic"), 1)[0][0][3].tolist() == [-3, -1]
    whole = run(Sb3VecEnvWrapper(Rig(), obs_group=None), 2)[1]
    assert whole[3][0]["terminal_observation"]["critic"].tolist() == [0, -2]
    with pytest.raises(ValueError, match=r"no observation group 'actor'.*'critic'"):
        Sb3VecEnvWrapper(Rig(), obs_group="actor")


def test_images_are_put_in_a_form_that_sb3_knows():
    rig = Rig()
    images = {"rgb": spaces.Box(0, 255, (8, 8, 3)), "depth": spaces.Box(-1, 1, (8, 8, 1))}
    rig.single_observation_space = spaces.Dict(policy=spaces.Dict(images))
    rig.observe = lambda: {"policy": {k: torch.ones(4, *v.shape) for k, v in images.items()}}
    envs = Sb3VecEnvWrapper(rig)
    obs, _, _, infos = run(envs, 2)[1]
    assert (obs["rgb"].dtype, obs["depth"].shape) == (np.uint8, (4, 1, 8, 8))
    assert infos[0]["terminal_observation"] in envs.observation_space


def test_actions_are_bounded_or_stay_discrete_outside_isaac_lab(device):
    assert Sb3VecEnvWrapper(Rig(), True, (-3, 3)).action_space == spaces.Box(-3, 3, (1,))
    with pytest.raises(ValueError, match="finite and increasing"):
        Sb3VecEnvWrapper(Rig(), action_bounds=(1, -1))
    rig = Rig(device, spaces.Discrete(3), keeps_final_obs=False)
    envs = Sb3VecEnvWrapper(rig)
    run(envs, 1, np.array([0, 1, 2, 1]))
    assert (rig.actions.dtype, rig.actions.tolist()) == (torch.int64, [0, 1, 2, 1])
    with pytest.raises(ValueError, match=r"shape \(2,\), not \(4,\)"):
        envs.step(noop(2))


class DirectRLEnv(Rig):
    """Has the name of Isaac Lab's class, and like its releases no `compute_final_obs`."""

    def __init__(self, **arguments):
        super().__init__(keeps_final_obs=False, **arguments)

    @staticmethod
    def seed(seed=-1):
        return 77 if seed == -1 else seed

    def heights(self, indices):
        return self.index


@pytest.mark.parametrize("kind", [Rig, DirectRLEnv])
@pytest.mark.parametrize(
    ("space", "shape"),
    [
        (spaces.Discrete(4), (4,)),
        (spaces.Discrete(4), (4, 1)),
        (spaces.MultiDiscrete([4]), (4, 1)),
        (spaces.Box(0, 4, (1,), np.float64), (4, 1)),
        (UNBOUNDED, (4,)),
    ],
    ids=str,
)
def test_isaac_lab_gets_float32_actions_in_the_shape_given(kind, space, shape, device):
    rig, actions = kind(device=device, action_space=space), np.arange(4).reshape(shape)
    for given in (actions, actions.tolist(), torch.from_numpy(actions)):
        run(Sb3VecEnvWrapper(rig), 1, given)
        assert (rig.actions.dtype, rig.actions.tolist()) == (torch.float32, actions.tolist())


def test_it_has_the_members_of_isaac_labs_wrapper():
    class Mine(Sb3VecEnvWrapper):
        pass

    rig = DirectRLEnv()
    envs = Mine(rig)
    assert (envs.sim_device, Mine.class_name(), str(envs)) == ("cpu", "Mine", f"<Mine{rig}>")
    assert envs.env_method("heights") == [0, 1, 2, 3]


def test_isaac_lab_is_seeded_once_and_reports_the_seed_that_it_used():
    rig = DirectRLEnv()
    envs = Sb3VecEnvWrapper(rig)
    assert (envs.seed(-1), envs.seed(5)) == ([77] * 4, [5] * 4)
    envs.reset()
    assert rig.given == (None, None)


def test_attributes_seeds_and_options(device):
    rig = Rig(device)
    envs = Sb3VecEnvWrapper(rig)
    envs.set_attr("index", 7, indices=[1, 2])
    assert (envs.get_attr("index"), envs.get_attr("index", -1)) == ([0, 7, 7, 3], [3])
    assert envs.get_attr("device", [0, 1]) == [device] * 2
    assert envs.seed(5) == [5] * 4
    envs.set_options({"terrain": 1})
    envs.reset()
    assert rig.given == (5, {"terrain": 1})


def test_ppo_trains_on_it(device):
    model = PPO("MlpPolicy", VecNormalize(Sb3VecEnvWrapper(Rig(device))), n_steps=16, device="cpu")
    assert {episode["l"] for episode in model.learn(64).ep_info_buffer} == {2, 3, 4, 5}


VECTOR_ENVS = {
    "sync": SyncVectorEnv,
    "wrapped": lambda *args, **kwargs: VectorWrapper(SyncVectorEnv(*args, **kwargs)),
    "stepwell": partial(stepwell.AsyncVectorEnv),
}


@pytest.mark.parametrize("kind", VECTOR_ENVS)
def test_a_vector_env_in_any_mode_gives_dummy_vec_envs_transitions(kind, mode):
    env_fns = staggered(
        truncate=True,
        observe=lambda env: np.array([env.index, env.np_random.random(), env.t], np.float32),
        inform=lambda env: {"success": 1} if env.t == env.length else {},
    )
    dummy = DummyVecEnv(env_fns)
    with Sb3VecEnvWrapper(VECTOR_ENVS[kind](env_fns, autoreset_mode=mode), False) as envs:
        assert envs.seed(2) == dummy.seed(2)
        pairs = zip(run(envs, 12, noop()), run(dummy, 12, noop()), strict=True)
    for actual, expected in pairs:
        assert_identical(actual[:3], expected[:3])
        for own, info in zip(actual[3], expected[3], strict=True):
            for key in ("terminal_observation", "TimeLimit.truncated", "success"):
                assert np.array_equal(own.get(key), info.get(key))


def test_a_vector_env_keeps_its_infos_by_default(mode):
    env_fns = staggered(inform=lambda env: {"t": env.t, "log": f"step {env.t}", "at": {"x": env.t}})
    with Sb3VecEnvWrapper(SyncVectorEnv(env_fns, autoreset_mode=mode)) as envs:
        pairs = zip(run(envs, 6, noop()), run(DummyVecEnv(env_fns), 6, noop()), strict=True)
    for (*_, dones, infos), (*_, expected) in pairs:
        assert ["episode" in info for info in infos] == dones.tolist()
        np.testing.assert_equal(
            [{**it, "episode": 0} for it in infos], [{**it, "episode": 0} for it in expected]
        )


def test_a_next_step_env_without_masked_resets_is_refused():
    with pytest.raises(ValueError, match="changes the other environments"):
        Sb3VecEnvWrapper(gym.make_vec("CartPole-v1", 4, "vector_entry_point"))
    envs = AsyncVectorEnv(counters(2), shared_memory=False, context="fork")
    with pytest.raises(ValueError, match="shared_memory=False"):
        Sb3VecEnvWrapper(envs)
    envs.close()
    for process in envs.processes:
        process.close()


def test_a_single_environment_is_refused():
    with pytest.raises(ValueError, match="no batched simulator: it lacks num_envs"):
        Sb3VecEnvWrapper(gym.make("CartPole-v1"))


def test_attributes_reach_the_members_of_a_vector_env():
    vector_env = SyncVectorEnv(counters(3))
    envs = Sb3VecEnvWrapper(vector_env)
    envs.set_attr("goal", 5, indices=[0, 2])
    assert envs.get_attr("goal") == [env.goal for env in vector_env.envs] == [5, 0, 5]
    assert envs.env_method("run", lambda env: env.index) == [0, 1, 2]


def test_ignoring_the_mask_is_found_out_though_one_step_changes_nothing():
    class IgnoresMask(VectorWrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset(seed=seed)

    coarse = staggered(observe=lambda env: np.full(3, env.t // 2, np.float32))
    with pytest.raises(ValueError, match="ignores reset_mask"):
        run(Sb3VecEnvWrapper(IgnoresMask(SyncVectorEnv(coarse))), 3, noop())


@pytest.mark.needs(package="mpe2")
def test_agents_as_rows_give_sb3_each_agents_info():
    from mpe2 import simple_spread_v4
    from pettingzoo.utils import BaseParallelWrapper

    class Informs(BaseParallelWrapper):
        def step(self, actions):
            *results, infos = self.env.step(actions)
            return *results, {it: {"name": it, "move": int(actions[it])} for it in infos}

    env_fns = [lambda: Informs(simple_spread_v4.parallel_env(max_cycles=3))] * 2
    with Sb3VecEnvWrapper(stepwell.MultiAgentVectorEnv(env_fns).agents_as_rows()) as envs:
        steps = run(envs, 4, np.array([0, 1, 2, 3, 4, 0]))
    assert steps[2][2].all()
    for *_, infos in steps:
        assert [info["name"] for info in infos] == ["agent_0", "agent_1", "agent_2"] * 2
        assert [info["move"] for info in infos] == [0, 1, 2, 3, 4, 0]


def test_a_batch_may_be_a_tuple():
    class Zipping(Rig):
        def step(self, actions):
            obs, *batches, extras = super().step(actions)
            return obs, *[tuple(it.tolist()) for it in batches], extras

    envs = Sb3VecEnvWrapper(Zipping(), action_bounds=(-1, 1))
    envs.reset()
    envs.step(ACTIONS)
    _, rewards, dones, _ = envs.step(ACTIONS)
    assert (rewards.tolist(), dones.tolist()) == ([2] * 4, [True, False, False, False])
