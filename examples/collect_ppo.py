"""PPO in one file, in the manner of CleanRL, whose rollouts come from `Pool.collect`.

The workers run a NumPy copy of the actor, so they need no torch and never wait for this process.
Values and log-probabilities are computed afterwards, for the whole rollout at once.

With --checkpoint, the run survives its workers' deaths, saves at SIGTERM, and goes on when it is
started again. It ends with the same weights as a run that nothing disturbed.
"""

import argparse
import signal
import sys
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import torch
from torch import nn
from torch.distributions import Normal

import stepwell

NUM_ENVS, ROLLOUT, EPOCHS, MINIBATCHES = 8, 256, 10, 8
GAMMA, LAMBDA, CLIP = 0.99, 0.95, 0.2

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="HalfCheetah-v5", help="any with continuous actions")
parser.add_argument("--steps", type=int, default=300_000)
parser.add_argument("--checkpoint", type=Path)
args = parser.parse_args()


def make_env():
    env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make(args.env))
    env = gymnasium.wrappers.NormalizeObservation(gymnasium.wrappers.ClipAction(env))
    return gymnasium.wrappers.NormalizeReward(env, GAMMA)


def network(inputs, outputs):
    hidden = nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


def act(layers, obs, env_ids, episode_start, inputs):
    """Runs in the workers. `inputs` is this step's exploration noise."""
    for weights, bias in layers[:-1]:
        obs = np.tanh(obs @ weights.T + bias)
    weights, bias = layers[-1]
    return obs @ weights.T + bias + inputs


def log_prob(obs, actions):
    return Normal(actor(obs), log_std.exp()).log_prob(actions).sum(-1)


def value(obs):
    return critic(torch.as_tensor(obs))[..., 0]


@torch.no_grad()
def collect(pool):
    layers = [(layer.weight.numpy(), layer.bias.numpy()) for layer in actor[::2]]
    noise = torch.randn(ROLLOUT, NUM_ENVS, len(log_std)) * log_std.exp()
    rollout = pool.collect(partial(act, layers), ROLLOUT, inputs=noise.numpy())

    values = value(rollout.obs)
    next_values = torch.cat([values[1:], value(rollout.last_obs)[None]])
    for t, row in np.argwhere(rollout.ended):
        info = rollout[t].info_list[row]
        next_values[t, row] = 0 if rollout.terminated[t, row] else value(info["final_obs"])
        returns.append(float(info["final_info"]["episode"]["r"]))

    advantages = torch.as_tensor(rollout.rewards).float() + GAMMA * next_values - values
    goes_on = torch.as_tensor(~rollout.ended)
    for t in reversed(range(ROLLOUT - 1)):
        advantages[t] += GAMMA * LAMBDA * goes_on[t] * advantages[t + 1]
    obs, actions = torch.as_tensor(rollout.obs), torch.as_tensor(rollout.actions)
    columns = obs, actions, log_prob(obs, actions), advantages, advantages + values
    return [column.flatten(0, 1) for column in columns]


def update(columns):
    for _ in range(EPOCHS):
        for rows in torch.randperm(ROLLOUT * NUM_ENVS).chunk(MINIBATCHES):
            obs, actions, old_log_prob, advantage, target = (column[rows] for column in columns)
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            ratio = (log_prob(obs, actions) - old_log_prob).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            loss = (value(obs) - target).square().mean() / 4 - gain.mean()
            optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, 0.5)
            optimiser.step()


def save(pool, updates):
    state = {"weights": model.state_dict(), "optimiser": optimiser.state_dict()}
    state |= {"envs": stepwell.state_dict(pool), "random": torch.get_rng_state()}
    unfinished = args.checkpoint.with_suffix(".unfinished")
    torch.save(state | {"updates": updates, "returns": returns}, unfinished)
    unfinished.replace(args.checkpoint)


def load(pool):
    state = torch.load(args.checkpoint, weights_only=True)
    model.load_state_dict(state["weights"])
    optimiser.load_state_dict(state["optimiser"])
    stepwell.load_state_dict(pool, state["envs"])
    torch.set_rng_state(state["random"])
    returns.extend(state["returns"])
    return state["updates"]


torch.manual_seed(0)
options, signals = {"autoreset_mode": "SameStep"}, []
if args.checkpoint:
    torch.set_num_threads(1)  # Results can depend on it, and the next job may have other cores.
    options |= {"on_failure": "replay", "max_restarts": None}
    # The handler only takes note, so that weights and environments are saved at the same point.
    signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))

with stepwell.Pool([make_env] * NUM_ENVS, **options) as pool:
    (obs_size,) = pool.single_observation_space.shape
    (action_size,) = pool.single_action_space.shape
    actor, critic, returns = network(obs_size, action_size), network(obs_size, 1), []
    log_std = nn.Parameter(torch.zeros(action_size))
    model = nn.ModuleList([actor, critic, nn.ParameterList([log_std])])
    parameters = list(model.parameters())
    optimiser = torch.optim.Adam(parameters, lr=3e-4, eps=1e-5)
    if args.checkpoint and args.checkpoint.exists():
        updates = load(pool)
    else:
        updates = 0
        pool.reset(seed=0)
    while updates < args.steps // (NUM_ENVS * ROLLOUT) and not signals:
        print(f"update {updates}", flush=True)
        update(collect(pool))
        updates += 1
    if args.checkpoint:
        save(pool, updates)

if signals:
    sys.exit(128 + signal.SIGTERM)
print(f"{len(returns)} episodes; the last {NUM_ENVS} average {np.mean(returns[-NUM_ENVS:]):.0f}")
