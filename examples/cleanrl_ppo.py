"""PPO in one file, on next-step autoreset.

The row after an episode's end is filler: its action is ignored and its observation starts the next
episode. Training on it teaches nonsense, so it is dropped. In return, the observation that comes
with an ending is the true last one, and a time-out bootstraps from it with no special case.
"""

import argparse

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

import stepwell

NUM_ENVS, ROLLOUT, GAMMA, LAMBDA, CLIP = 16, 64, 0.99, 0.95, 0.2

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=150_000)
args = parser.parse_args()


def network(outputs):
    layers = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    return nn.Sequential(*layers)


@torch.no_grad()
def collect(envs, obs, filler):
    rows = []
    for _ in range(ROLLOUT):
        policy = Categorical(logits=actor(obs))
        action = policy.sample()
        *arrays, infos = envs.step(action.numpy())
        after, reward, terminated, truncated = map(torch.from_numpy, arrays)
        if "episode" in infos:
            returns.extend(infos["episode"]["r"][infos["_episode"]])
        target = reward.float() + GAMMA * critic(after)[:, 0] * ~terminated
        ended = terminated | truncated
        rows.append((obs, action, policy.log_prob(action), target, ended, ~filler))
        obs, filler = after, ended

    seen, action, log_prob, target, ended, real = map(torch.stack, zip(*rows, strict=True))
    value = critic(seen)[..., 0]
    advantage = target - value
    for t in reversed(range(ROLLOUT - 1)):
        advantage[t] += GAMMA * LAMBDA * advantage[t + 1] * ~ended[t]
    transitions = [
        column[real] for column in (seen, action, log_prob, advantage, advantage + value)
    ]
    return transitions, obs, filler


def update(transitions):
    for _ in range(8):
        for rows in torch.randperm(len(transitions[0])).chunk(4):
            seen, action, old_log_prob, advantage, target = (column[rows] for column in transitions)
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            ratio = (Categorical(logits=actor(seen)).log_prob(action) - old_log_prob).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            loss = (critic(seen)[:, 0] - target).square().mean() / 2 - gain.mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()


torch.manual_seed(0)
actor, critic, returns = network(2), network(1), []
optimiser = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=1e-3)
with stepwell.make_vec("CartPole-v1", NUM_ENVS, "async", {"record_episodes": True}) as envs:
    obs = torch.from_numpy(envs.reset(seed=0)[0])
    filler = torch.zeros(NUM_ENVS, dtype=torch.bool)
    for _ in range(args.steps // (NUM_ENVS * ROLLOUT)):
        transitions, obs, filler = collect(envs, obs, filler)
        update(transitions)

print(f"{len(returns)} episodes; the last 20 average {np.mean(returns[-20:]):.1f}")
