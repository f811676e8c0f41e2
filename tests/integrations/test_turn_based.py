"""PettingZoo's turn-based games against its own `agent_iter` loop."""

import importlib
import itertools
import random
from functools import partial

import numpy as np
import pytest

from stepwell import Episode, MultiAgentVectorEnv, Pool, aio, evaluate
from tests.support.faults import kill, once

pytestmark = [
    pytest.mark.needs(package="pettingzoo"),
    pytest.mark.needs(package="rlcard"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]

TWO = {"workers": 2}
COUNT = 4


def make(module, name="env", **kwargs):
    return getattr(importlib.import_module(module), name)(**kwargs)


GAMES = {
    "connect four": partial(make, "pettingzoo.classic.connect_four_v3"),
    "tic-tac-toe": partial(make, "pettingzoo.classic.tictactoe_v3"),
    "poker for four": partial(make, "pettingzoo.classic.texas_holdem_v4", num_players=4),
    "poker for three": partial(make, "pettingzoo.classic.texas_holdem_no_limit_v6", num_players=3),
    "rock, paper, scissors": partial(make, "pettingzoo.classic.rps_v2", max_cycles=3),
    "knockout": partial(make, "tests.support.games", "Knockout"),
}
games = pytest.mark.parametrize("name", GAMES)


def numbers_of(seed):
    return iter(partial(random.Random(seed).randrange, 1000), None)


def reference(name, seed, **kwargs):
    from tests.support.games import own_loop

    return own_loop(GAMES[name](), seed, numbers_of(seed), **kwargs)


def by_agent(turns):
    """Returns each player's turns in a form that compares. Those of one step have no order."""
    each = {}
    for agent, (obs, reward, terminated, truncated, info) in turns:
        shown = repr({key: np.asarray(it).tolist() for key, it in sorted(_flat(obs, info))})
        each.setdefault(agent, []).append((shown, float(reward), terminated, truncated))
    return each


def _flat(obs, info):
    yield from obs.items() if isinstance(obs, dict) else [("", obs)]
    yield from ((f"info {key}", value) for key, value in info.items())


def turns_in(result):
    """Returns what one environment's row says, as `last` would."""
    obs, rewards, terminated, truncated, infos = result
    assert not any(rewards[agent] for agent in rewards.keys() - obs.keys())
    shown = infos.get("final_obs", obs)
    infos = infos.get("final_info", infos)
    return [
        (it, (shown[it], rewards[it], terminated[it], truncated[it], infos.get(it, {})))
        for it in shown
    ]


def acting(masks, row):
    return [agent for agent, mask in masks.items() if mask[row]]


def play_first_ready(pool, seeds, moves_of):
    """Plays a game for each seed, with only the mover's action. Returns the turns of each."""
    waiting, playing, turns = list(seeds), {}, {seed: [] for seed in seeds}

    def start(env_id):
        seed = waiting.pop()
        playing[env_id] = seed, iter(moves_of(seed))
        pool.send_reset([env_id], seed=[seed])

    for env_id in range(pool.num_envs):
        start(env_id)
    while pool.in_flight:
        batch = pool.recv(min_envs=1)
        for row, (env_id, result) in enumerate(zip(batch.env_ids, batch.by_env(), strict=True)):
            seed, moves = playing[env_id]
            turns[seed] += turns_in(result)
            agent, move = next(moves, (None, None))
            assert acting(batch.agent_mask, row) == [agent] * (agent is not None)
            assert batch.ended[row] == (agent is None)
            if agent is not None:
                pool.send([{agent: move}], [env_id])
            elif waiting:
                start(env_id)
    return turns


@games
@pytest.mark.parametrize("cheats", [False, True], ids=["legal", "illegal"])
def test_games_equal_pettingzoos_own_loop(name, cheats, transport):
    expected = {seed: reference(name, seed, cheats=cheats) for seed in range(24)}
    with Pool([GAMES[name]] * COUNT, autoreset_mode="Disabled", **transport) as pool:
        turns = play_first_ready(pool, expected, lambda seed: expected[seed][1])
    for seed, (own, _) in expected.items():
        assert by_agent(turns[seed]) == by_agent(own)


def test_the_games_have_what_they_are_chosen_for():
    def any_game(name, test, **kwargs):
        return any(test(*reference(name, seed, **kwargs)) for seed in range(24))

    def moves_twice(turns, moves):
        return any(one[0] == other[0] for one, other in itertools.pairwise(moves))

    def leaves_early(turns, moves):
        return any(one[1][2] and not any(other[1][2:4]) for one, other in itertools.pairwise(turns))

    assert any_game("poker for three", moves_twice)
    assert any_game("knockout", moves_twice)
    assert any_game("knockout", leaves_early)
    assert any_game("rock, paper, scissors", lambda turns, moves: turns[-1][1][3])
    for name in ("connect four", "tic-tac-toe", "poker for four"):
        assert any_game(name, lambda turns, moves: all(turns[-1][1][2:4]), cheats=True)


@pytest.mark.parametrize("name", ["connect four", "rock, paper, scissors", "knockout"])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_autoreset_gives_every_player_its_ending_and_the_next_game_its_first_turn(name, mode):
    references = [reference(name, seed) for seed in range(3)]
    first_turn = references[0][0][:1]
    with MultiAgentVectorEnv(
        [GAMES[name]], autoreset_mode=mode, record_episodes=True, **TWO
    ) as envs:
        envs.reset(seed=0)
        for own, moves in references:
            turns = list(first_turn)
            for agent, move in moves:
                assert acting(envs.agent_mask, 0) == [agent]
                batch = envs.pool.step({agent: [move]})
                (result,) = batch.by_env()
                turns += turns_in(result._replace(obs=result.infos.get("final_obs", result.obs)))
            assert by_agent(turns) == by_agent(own)
            assert batch.per_env.truncated[0] == any(last[3] and not last[2] for _, last in own)
            totals = {agent: sum(it[1] for it in each) for agent, each in by_agent(own).items()}
            assert result.infos["episode"]["r"] == totals
            if mode == "NextStep":
                assert acting(envs.agent_mask, 0) == []
                (result,) = envs.pool.step({}).by_env()
            ((agent, (_obs, *rest)),) = first_turn
            assert list(result.obs) == [agent]
            assert by_agent([(agent, (result.obs[agent], *rest))]) == by_agent(first_turn)


@pytest.mark.parametrize("walkover", [1, 4])
def test_what_players_are_owed_at_the_reset_is_paid_with_the_first_step(walkover):
    options = {"walkover": walkover}
    own, moves = reference("knockout", 1, options=options)
    with Pool([GAMES["knockout"]], autoreset_mode="Disabled", record_episodes=True, **TWO) as pool:
        pool.reset(options=options)
        batches = [pool.step([dict([move])]) for move in moves] or [pool.step({})]
    assert batches[0].terminated["d"][0]
    assert batches[0].obs["d"][0].tolist() == [0, 3]
    totals = {agent: sum(it[1] for it in each) for agent, each in by_agent(own).items()}
    assert batches[-1].info_list[0]["episode"]["r"] == totals


def first_legal(obs, env_ids, episode_start):
    """Gives every player a legal move that depends on what it sees alone."""

    def moves(board, mask):
        pieces = board.reshape(len(board), -1).sum(1, keepdims=True).astype(int)
        return (mask * (1 + (np.arange(mask.shape[1]) + pieces) % 3)).argmax(1)

    return {agent: moves(own["observation"], own["action_mask"]) for agent, own in obs.items()}


def stepped(pool, steps):
    return [pool.step(first_legal(pool.observe(), None, None)) for _ in range(steps)]


def shown(batches):
    return [repr([tuple(result) for result in batch.by_env()]) for batch in batches]


seeded_games = pytest.mark.parametrize("name", ["connect four", "poker for four"])
SEEDED = {"seeding": "episode", **TWO}


@seeded_games
@pytest.mark.parametrize("policy_in", ["workers", "caller"])
def test_a_rollout_equals_its_steps(name, policy_in):
    with Pool([GAMES[name]] * COUNT, **SEEDED) as pool:
        pool.reset(seed=0)
        expected = stepped(pool, 50)
        pool.reset(seed=0)
        rollout = pool.collect(first_legal, 50, policy_in=policy_in)
    assert shown(rollout) == shown(expected)
    for agent, mask in rollout.agent_mask.items():
        assert mask[1:].tolist() == [batch.agent_mask[agent].tolist() for batch in expected[:-1]]
    assert any(batch.ended.any() for batch in expected)


@seeded_games
def test_a_replay_a_checkpoint_and_a_snapshot_go_on_alike(name, tmp_path):
    with Pool([GAMES[name]] * COUNT, on_failure="replay", **SEEDED) as pool:
        pool.reset(seed=0)
        stepped(pool, 2)
        pool.save(tmp_path / "games")
        snapshot = pool.snapshot(1)
        expected = stepped(pool, 30)

        pool.restore(tmp_path / "games")
        after = stepped(pool, 15)
        pool.map(once(tmp_path / "done", kill))
        assert shown(after + stepped(pool, 15)) == shown(expected)
        assert (pool.statistics().worker_deaths, sum(pool.statistics().restarts)) == (1, 0)

        pool.load_snapshot(snapshot)
        source = list(expected[0].by_env())[1]
        assert list(map(repr, stepped(pool, 1)[0].by_env())) == [repr(source)] * COUNT


@pytest.mark.parametrize("policy_in", ["workers", "caller"])
def test_games_can_be_evaluated(policy_in):
    episodes = list(map(Episode, range(9)))
    result = evaluate(first_legal, GAMES["poker for four"], episodes, policy_in=policy_in, **TWO)
    alone = evaluate(first_legal, GAMES["poker for four"], episodes, num_envs=1, workers=0)
    assert repr(result.returns) == repr(alone.returns)
    assert sum(result.returns.values()).tolist() == [0] * 9
    assert result.returns["player_0"].any()


async def test_a_game_can_be_leased():
    own, moves = reference("tic-tac-toe", 0)
    async with aio.Pool([GAMES["tic-tac-toe"]], **TWO) as pool, pool.lease() as env:
        await env.reset(seed=0)
        turns = [turn for move in moves for turn in turns_in(await env.step(dict([move])))]
    assert by_agent(turns) == by_agent(own[1:])


def test_a_game_that_names_no_players_works():
    game = partial(make, "pettingzoo.test.example_envs.generated_agents_env_v0")
    env, turns = game(), []
    env.reset(seed=3)
    for agent in env.agent_iter():
        turns.append((agent, last := env.last()))
        env.step(None if any(last[2:4]) else 0)
    with Pool([game], autoreset_mode="Disabled", **TWO) as pool:
        batch = pool.reset(seed=3)
        seen = turns_in(next(batch.by_env()))
        while not batch.ended[0]:
            batch = pool.step({agent: [0] for agent in acting(batch.agent_mask, 0)})
            seen += turns_in(next(batch.by_env()))
    # Its observations are drawn from spaces that it does not seed.
    shapes = [[(it, (np.shape(last[0]), *last[1:])) for it, last in each] for each in (seen, turns)]
    assert by_agent(shapes[0]) == by_agent(shapes[1])


def test_a_missing_move_is_an_error_that_changes_nothing():
    with MultiAgentVectorEnv([GAMES["tic-tac-toe"]] * 2, **TWO) as envs:
        envs.reset()
        with pytest.raises(ValueError, match="needs an action for 'player_1'"):
            envs.step({"player_2": [0, 0]})
        obs, *_, infos = envs.step({"player_1": [4, 0]})
        assert envs.action_masks(obs, infos)["player_2"].sum(1).tolist() == [8, 8]
