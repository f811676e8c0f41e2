"""Trains a small network at tic-tac-toe by self-play, and tests it against a random player.

It needs torch and PettingZoo's classic games.
"""

import argparse

import numpy as np
import torch
from pettingzoo.classic import tictactoe_v3

import stepwell

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300_000)
args = parser.parse_args()

GAMES, TURNS = 64, 32
PLAYERS = "player_1", "player_2"

torch.manual_seed(0)
torch.set_num_threads(1)
network = torch.nn.Sequential(torch.nn.Linear(18, 128), torch.nn.ReLU(), torch.nn.Linear(128, 9))
optimizer = torch.optim.Adam(network.parameters(), lr=0.01)


def movers_view(obs):
    """Returns the board and the legal moves of whoever is to move. The other's rows are zero."""
    return [
        torch.as_tensor(sum(obs[player][key] for player in PLAYERS)).float()
        for key in ("observation", "action_mask")
    ]


def moves_of(board, legal):
    logits = network(board.flatten(-3)).masked_fill(legal == 0, -1e9)
    return torch.distributions.Categorical(logits=logits)


@torch.no_grad()
def policy(obs, env_ids, episode_start):
    """Gives both players the same move, of which only the mover's is used."""
    return dict.fromkeys(PLAYERS, moves_of(*movers_view(obs)).sample())


def learn(rollout):
    """Makes the winner's moves likelier, and the loser's rarer. Unfinished games count as draws."""
    outcome, advantage = np.zeros((2, GAMES)), np.zeros((TURNS, GAMES))
    for t in reversed(range(TURNS)):
        ended = rollout.ended[t]
        outcome[:, ended] = [rollout.rewards[player][t, ended] for player in PLAYERS]
        advantage[t] = np.where(rollout.agent_mask[PLAYERS[0]][t], *outcome)
    moves = moves_of(*movers_view(rollout.obs))
    gain = moves.log_prob(torch.as_tensor(rollout.actions[PLAYERS[0]])) * torch.as_tensor(advantage)
    optimizer.zero_grad()
    (-gain.mean() - 0.05 * moves.entropy().mean()).backward()
    optimizer.step()


def against_random(player, games=500):
    """Returns the outcome of each game for the network, which plays as `player`."""
    rng = np.random.default_rng(0)

    @torch.no_grad()
    def both(obs, env_ids, episode_start):
        board, legal = movers_view(obs)
        random = (legal.numpy() * rng.uniform(1, 2, legal.shape)).argmax(1)
        return dict.fromkeys(PLAYERS, random) | {player: moves_of(board, legal).mode}

    return stepwell.evaluate(both, tictactoe_v3.env, games, num_envs=GAMES).returns[player]


with stepwell.Pool([tictactoe_v3.env] * GAMES, autoreset_mode="SameStep") as pool:
    pool.reset(seed=0)
    for _ in range(args.steps // (GAMES * TURNS)):
        learn(pool.collect(policy, TURNS, policy_in="caller", groups=1))

outcomes = np.concatenate([against_random(player) for player in PLAYERS])
won, lost = np.mean(outcomes > 0), np.mean(outcomes < 0)
print(f"{len(outcomes)} episodes against a random player: won {won:.0%}, lost {lost:.0%}")
