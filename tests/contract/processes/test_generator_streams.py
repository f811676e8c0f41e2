"""Each environment, and each copy of a policy, has its own stream of the global generators."""

import importlib
import os
import random
import sys
import time
from random import random as imported_early

import gymnasium as gym
import numpy as np
import pytest

from stepwell import Pool
from tests.support.envs import counters, noop
from tests.support.scripts import run_python

TORCH = pytest.mark.needs(package="torch")


def torch():
    return importlib.import_module("torch")


def random_gauss():
    return random._inst.gauss()


def scipy_draw():
    return importlib.import_module("scipy.stats").norm.rvs()


# Each normal draw leaves a spare number behind, which belongs to the stream too.
GENERATORS = [
    pytest.param(lambda seed: random.seed(seed), lambda: random.gauss(), id="random"),
    pytest.param(lambda seed: random.seed(seed), lambda: imported_early(), id="imported"),
    pytest.param(
        *(lambda seed: random._inst.seed(seed), lambda: random._inst.randrange(10**9)),
        id="as networkx takes it",
    ),
    pytest.param(
        *(lambda seed: random._inst.setstate(random.Random(seed).getstate()), random_gauss),
        id="by its state",
    ),
    pytest.param(lambda seed: np.random.seed(seed), lambda: np.random.randn(), id="numpy"),
    pytest.param(
        *(lambda seed: np.random.mtrand._rand.seed(seed), lambda: np.random.mtrand._rand.randn()),
        id="as scikit-learn takes it",
    ),
    pytest.param(
        *(lambda seed: np.random.seed(seed), scipy_draw),
        id="scipy",
        marks=pytest.mark.needs(package="scipy"),
    ),
    pytest.param(
        *(lambda seed: torch().manual_seed(seed), lambda: torch().randn(1).item()),
        id="torch",
        marks=TORCH,
    ),
]


@pytest.fixture(autouse=True)
def _one_core(monkeypatch):
    monkeypatch.setenv("PYTHON_CPU_COUNT", "1")


def rewards(env_fns, steps, seed=0, **options):
    with Pool(env_fns, **options) as pool:
        pool.reset(seed=seed)
        return pool.step_many([noop(len(env_fns))] * steps).rewards


@pytest.mark.parametrize(("seed", "draw"), GENERATORS)
def test_a_reset_that_seeds_gives_the_numbers_of_gymnasium(seed, draw, caplog):
    def on_reset(env):
        time.sleep(0.02)  # So that threads take turns, here and below.
        seed(env.seeds[-1])

    def pay(env):
        time.sleep(0.001)
        return draw()

    draw()
    env_fns = counters(3, 99, on_reset=on_reset, pay=pay)
    peer = gym.vector.AsyncVectorEnv(env_fns, shared_memory=False, context="fork")
    peer.reset(seed=0)
    expected = [peer.step(noop(3))[1] for _ in range(5)]
    peer.close()
    for options in {}, {"threads": True}, {"threads": True, "workers": 3}:
        assert np.array_equal(rewards(env_fns, 5, **options), expected), options
    assert not caplog.messages


@pytest.mark.parametrize(("seed", "draw"), GENERATORS)
def test_a_first_draw_that_comes_late_is_that_of_a_process_each(seed, draw):
    draw()
    env_fns = counters(3, 60, pay=lambda env: draw() if env.episode and env.t > 40 else 0)
    packed = rewards(env_fns, 110)
    assert np.array_equal(packed, rewards(env_fns, 110, workers=3))
    assert np.unique(packed[-3:]).size == 9


@pytest.mark.parametrize(("seed", "draw"), GENERATORS)
def test_unseeded_environments_share_no_stream(seed, draw):
    draw()
    env_fns = counters(2, pay=lambda env: draw())
    options = {}, {}, {"workers": 2}, {"workers": 2}, {"threads": True}, {"threads": True}
    assert np.unique([rewards(env_fns, 1, None, **it) for it in options]).size == 12


@pytest.mark.parametrize(("seed", "draw"), GENERATORS)
def test_the_seeding_of_a_factory_stands(seed, draw):
    expected = []
    for index in range(2):
        seed(40 + index)
        expected.append([draw() for _ in range(3)])
    env_fns = counters(2, on_init=lambda env: seed(40 + env.index), pay=lambda env: draw())
    assert rewards(env_fns, 3).T.tolist() == expected


def test_a_seeded_run_repeats_through_recycling():
    env_fns = counters(2, 2, pay=lambda env: np.random.rand())
    packed, apart = (rewards(env_fns, 8, recycle_after=1, workers=it) for it in (1, 2))
    assert np.array_equal(packed, apart)
    assert np.unique(packed[packed > 0]).size == 12


@TORCH
def test_torch_may_be_imported_only_in_a_late_step(tmp_path):
    code = """
import stepwell
from tests.support.envs import counters

def pay(env):
    if env.t < 3:
        return 0
    import torch
    if env.t == 3:
        torch.manual_seed(7)
    return torch.rand(1).item()

with stepwell.Pool(counters(2, 9, pay=pay)) as pool:
    pool.reset()
    one, other = pool.step_many([[0, 0]] * 5).rewards[2:].T.tolist()
print(one == other, len(set(one)))
"""
    assert run_python("-c", code, cwd=tmp_path) == ["True 3"]


@pytest.fixture
def policy(tmp_path, monkeypatch):
    (tmp_path / "agent.py").write_text(
        "import numpy as np\nnp.random.seed(0)\n"
        "def act(obs, ids, starts):\n    return np.random.randint(5, size=len(ids))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda: importlib.import_module("agent").act
    del sys.modules["agent"]


def test_a_policys_module_that_seeds_makes_no_two_alike(policy):
    env_fns = counters(2, 99, pay=lambda env: np.random.rand())
    with Pool(env_fns, workers=2) as pool:
        runs = []
        for _ in range(2):
            pool.reset(seed=0)
            runs.append([pool.collect(policy(), 20) for _ in range(2)])
    actions = [[tuple(own) for it in run for own in it.actions.T] for run in runs]
    assert len(set(actions[0])) == 4
    assert actions[0] == actions[1]
    assert np.array_equal(runs[0][0].rewards, rewards(env_fns, 20))


@TORCH
@pytest.mark.parametrize("reset_seed", [None, 0])
def test_a_torch_policy_follows_the_callers_seed(reset_seed):
    def sample(obs, ids, starts):
        return torch().distributions.Categorical(torch().ones(len(ids), 5)).sample()

    def run(seed):
        torch().manual_seed(seed)
        pool.reset(seed=reset_seed)
        return [tuple(own) for _ in range(2) for own in pool.collect(sample, 20).actions.T]

    torch()
    with Pool(counters(2), workers=2) as pool:
        first = run(0)
        assert run(0) == first
        assert len({*first, *run(1)}) == 8


@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64])
def test_an_environment_may_give_numpy_a_bit_generator_of_its_own(kind):
    def choose(env):
        np.random.set_bit_generator(kind(env.index))

    env_fns = counters(2, 2, on_reset=choose, pay=lambda env: np.random.rand())
    expected = [np.random.RandomState(kind(index)).rand(2).tolist() for index in range(2)]
    got = rewards(env_fns, 8, recycle_after=1, autoreset_mode="SameStep")
    assert got.T.tolist() == [4 * it for it in expected]


def test_a_factory_that_holds_a_function_of_random_draws_from_its_environments_stream(caplog):
    def pay(env, draw=imported_early):
        return draw()

    env_fns = counters(3, 99, on_reset=lambda env: random.seed(env.index), pay=pay)
    expected = [[it.random(), it.random()] for it in map(random.Random, range(3))]
    assert rewards(env_fns, 2).T.tolist() == expected
    assert not caplog.messages


def test_the_children_of_an_environment_draw_other_numbers_than_it():
    def draw_in_a_child(env):
        reader, writer = os.pipe()
        if os.fork() == 0:
            os._exit(os.write(writer, random.randbytes(8)))
        return os.read(reader, 8) != random.randbytes(8)

    with Pool(counters(2)) as pool:
        assert pool.map(draw_in_a_child) == (True, True)


def test_streams_are_apart_though_a_function_of_random_was_wrapped_before_the_import(tmp_path):
    code = """
import random
seed = random.seed
random.seed = lambda *arguments: seed(*arguments)
import stepwell
from tests.support.envs import counters
with stepwell.Pool(counters(4), workers=2) as pool:
    for env_id in range(4):
        pool.map(lambda env: random.seed(env_id), env_ids=[env_id])
    drawn = pool.map(lambda env: random.random())
print(drawn == tuple(random.Random(it).random() for it in range(4)))
"""
    assert run_python("-c", code, cwd=tmp_path) == ["True"]
