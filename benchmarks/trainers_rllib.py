"""RLlib's PPO on each route, and its sampling rate on Stepwell beside its own vector envs."""

import time
from functools import partial

import claims
import gymnasium
import rollouts
import torch
from timing import compare

from stepwell import usable_cores
from stepwell._tools.loopback_ray import keep_ray_on_loopback

keep_ray_on_loopback()

import ray  # noqa: E402
from mpe2 import simple_spread_v4  # noqa: E402
from ray.rllib.algorithms.ppo import PPOConfig  # noqa: E402
from ray.rllib.env import multi_agent_env, multi_agent_env_runner, single_agent_env_runner  # noqa: E402
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv  # noqa: E402

from stepwell.rllib import PoolBaseEnv, configure  # noqa: E402

CARTPOLE = partial(gymnasium.make, "CartPole-v1")


def ppo(num_envs):
    config = PPOConfig().env_runners(num_env_runners=0, num_envs_per_env_runner=num_envs)
    config.training(train_batch_size=2000, num_epochs=6, lr=3e-4, vf_loss_coeff=0.01)
    return config.debugging(seed=0, log_level="ERROR")


def shared(config):
    return config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")


def learning(args):
    ray.tune.register_env("pool", lambda _: PoolBaseEnv([CARTPOLE] * 8))
    old = ppo(8).environment("pool")
    old.api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
    two_cartpoles = partial(multi_agent_env.make_multi_agent("CartPole-v1"), {"num_agents": 2})
    routes = {
        "PoolBaseEnv": old,
        "configure": configure(ppo(8), CARTPOLE),
        "configure, two agents": configure(shared(ppo(8)), two_cartpoles),
    }
    lines = []
    for name, config in routes.items():
        algorithm = config.build_algo()
        returns = [algorithm.train()["env_runners"]["episode_return_mean"] for _ in range(10)]
        algorithm.stop()
        lines.append(f"{name} {returns[0]:.0f} to {returns[-1]:.0f}")
    return f"Mean return on CartPole over 20,000 steps: {'; '.join(lines)}. Target: rising."


def rate(runner):
    start = time.perf_counter()
    runner.sample(num_timesteps=1000)
    return 1000 / (time.perf_counter() - start)


def sampling(args):
    single = single_agent_env_runner.SingleAgentEnvRunner
    multi = multi_agent_env_runner.MultiAgentEnvRunner
    spread = simple_spread_v4.parallel_env
    ray.tune.register_env("spread", lambda _: ParallelPettingZooEnv(spread()))
    cases = [
        (name, mode, single, ppo(16), partial(gymnasium.make, name))
        for name in ("CartPole-v1", "Humanoid-v5")
        for mode in ("sync", "async")
    ] + [("spread", "sync", multi, shared(ppo(16)), spread)]
    lines = []
    for name, mode, runner_class, config, env_fn in cases:
        own = runner_class(
            config=config.copy().environment(name).env_runners(gym_env_vectorize_mode=mode)
        )
        ours = configure(config, env_fn).env_runner_cls(config=config)
        for threads in (usable_cores(), 1):
            torch.set_num_threads(threads)
            ratio = compare(partial(rate, ours), partial(rate, own), rounds=args.rounds)
            lines.append(f"{name} x16, {threads} torch threads: {ratio:.2f} times {mode}")
        own.stop()
        ours.stop()
    return f"A runner's sampling rate over that with RLlib's own vector env. {'; '.join(lines)}."


def env_runners(args):
    def sampled(group):
        batches = group.foreach_env_runner(lambda it: it.sample(), local_env_runner=False)
        return sum(len(episode) for episodes in batches for episode in episodes)

    lines = []
    for env_id, count in rollouts.WITH_A_NETWORK.items():
        config = PPOConfig().environment(env_id).debugging(log_level="ERROR")
        config.rl_module(model_config={"fcnet_hiddens": [64, 64], "fcnet_activation": "tanh"})
        config.training(train_batch_size=rollouts.STEPS * count, minibatch_size=128)
        config.env_runners(
            num_env_runners=usable_cores(),
            num_envs_per_env_runner=count // usable_cores(),
            rollout_fragment_length=rollouts.STEPS,
        )
        algorithm, policy = (
            config.build_algo(),
            partial(rollouts.torch_policy, *rollouts.network(env_id)),
        )
        with rollouts.pool_for(env_id, count, autoreset_mode="SameStep") as pool:
            ours = partial(rollouts.rate, rollouts.collecting(pool, policy))
            theirs = partial(rollouts.rate, partial(sampled, algorithm.env_runner_group))
            lines.append(f"{env_id} x{count} {compare(ours, theirs, rounds=args.rounds):.2f}")
        algorithm.stop()
    return f"`collect` with torch in the workers, over a runner on each core: {'; '.join(lines)}."


if __name__ == "__main__":
    ray.init(include_dashboard=False)
    claims.run(__doc__, learning, sampling, env_runners)
