"""What a signal handler may do with a pool that is in the middle of a call."""

import signal
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from gymnasium.error import ClosedEnvironmentError

from stepwell import AsyncVectorEnv, Pool
from tests.support.compare import assert_identical
from tests.support.envs import SimulatorError, T, break_down, counters, noop, wait_for, when
from tests.support.signals import handling, raising, signal_caller

pytestmark = pytest.mark.timeout(30, method="thread")  # Some tests need SIGALRM for themselves.

STEPS = {
    "array": lambda pool: pool.step(noop()),
    "list": lambda pool: pool.step([0] * 4),
    "chosen": lambda pool: pool.step(noop(), [0, 1, 2, 3]),
}


@contextmanager
def signalled_in_second_step(folder, use, kind=Pool, **options):
    """Yield a pool that has made one step. While it waits for the next, a handler runs `use`."""
    gate, send = folder / "gate", signal_caller(signal.SIGUSR1)
    hook = when(lambda env: (send(env), wait_for(gate)(env)), index=3, t=2, episode=0)
    env_fns = counters(length=9, on_step=hook, inform=lambda env: {"t": env.t})

    def handler(number, frame):
        gate.touch()
        use(pool)

    with (
        kind(env_fns, workers=2, journal=True, **options) as pool,
        handling(signal.SIGUSR1, handler),
    ):
        pool.reset(seed=0)
        pool.step(noop())
        yield pool
        assert gate.exists()
        assert signal.getsignal(signal.SIGUSR1) is handler


def assert_is_step(batch, t):
    assert batch.obs.tolist() == [[index, 0, t] for index in range(4)]
    assert batch.infos["t"].tolist() == [t] * 4
    assert batch.rewards.tolist() == [1] * 4
    assert batch.valid.all()


ALLOWED = {
    "get_attr": (lambda pool: pool.get_attr("t"), (2,) * 4),
    "call": (lambda pool: pool.call("run", (lambda env: env.t,), env_ids=[3, 0]), (2, 2)),
    "map": (lambda pool: pool.map(lambda env: env.t), (2,) * 4),
    "set_attr": (lambda pool: pool.set_attr("goal", 5) or pool.get_attr("goal"), (5,) * 4),
    "observe": (lambda pool: pool.observe()[:, T].tolist(), [2] * 4),
    "statistics": (lambda pool: pool.statistics().restarts, (0,) * 4),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("name", ALLOWED)
def test_a_handler_may_ask_and_the_step_still_returns_its_result(name, step, tmp_path):
    (ask, expected), answers = ALLOWED[name], []
    with signalled_in_second_step(tmp_path, lambda pool: answers.append(ask(pool))) as pool:
        assert_is_step(STEPS[step](pool), 2)
        assert answers == [expected]
        assert_is_step(STEPS[step](pool), 3)


def test_a_handler_may_ask_while_recv_waits(tmp_path):
    answers = []
    with signalled_in_second_step(
        tmp_path, lambda it: answers.append(it.map(id, env_ids=[0]))
    ) as pool:
        pool.send(noop(2), [2, 3])
        assert pool.recv().obs[:, T].tolist() == [2, 2]
        assert len(answers) == 1


def test_a_handler_may_ask_through_a_vector_env(tmp_path):
    answers = []

    def ask(envs):
        answers.append(envs.get_attr("t"))

    with signalled_in_second_step(tmp_path, ask, AsyncVectorEnv) as envs:
        assert envs.step(noop())[0][:, T].tolist() == [2] * 4
        assert answers == [(2,) * 4]


@pytest.mark.parametrize("step", STEPS)
def test_a_checkpoint_that_a_handler_saves_has_the_step(step, tmp_path):
    path = tmp_path / "run"
    with signalled_in_second_step(tmp_path, lambda pool: pool.save(path)) as pool:
        batch = STEPS[step](pool)
        assert_is_step(batch, 2)
        with Pool(counters(length=9), workers=0, journal=True) as other:
            assert_identical(other.restore(path).obs, batch.obs)
            assert_identical(other.step(noop()).obs, pool.step(noop()).obs)


@pytest.mark.parametrize("step", STEPS)
def test_after_a_handler_closes_the_pool_the_step_says_so(step, tmp_path):
    with signalled_in_second_step(tmp_path, Pool.close) as pool:
        with pytest.raises(ClosedEnvironmentError):
            STEPS[step](pool)
        assert pool.closed


REFUSED = {
    "step": lambda pool, path: pool.step(noop()),
    "step of some": lambda pool, path: pool.step([0], [1]),
    "reset": lambda pool, path: pool.reset(),
    "send": lambda pool, path: pool.send(noop()),
    "send_reset": lambda pool, path: pool.send_reset(),
    "recv": lambda pool, path: pool.recv(),
    "discard": lambda pool, path: pool.discard(),
    "restore": lambda pool, path: pool.restore(path),
    "rebuild": lambda pool, path: pool.rebuild(),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_handler_may_not_move_the_environments(name, tmp_path):
    def attempt(pool):
        with pytest.raises(RuntimeError, match="signal handler"):
            REFUSED[name](pool, tmp_path / "run")

    with signalled_in_second_step(tmp_path, attempt) as pool:
        pool.save(tmp_path / "run")
        assert_is_step(pool.step(noop()), 2)
        assert pool.in_flight == ()
        assert_is_step(pool.step(noop()), 3)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "error", [KeyboardInterrupt, SystemExit, TimeoutError, OSError, ValueError]
)
def test_a_handlers_exception_is_no_failure_of_an_environment(error, step, tmp_path):
    def fail(pool):
        raise error("from the handler")

    with signalled_in_second_step(tmp_path, fail) as pool:
        with pytest.raises(error, match=r"^from the handler$"):
            STEPS[step](pool)
        assert_is_step(STEPS[step](pool), 3)


def test_a_handler_that_a_handler_installs_stays(tmp_path):
    def rearm(pool):
        signal.signal(signal.SIGUSR2, replacement)

    replacement = raising(ValueError)
    with handling(signal.SIGUSR2, raising(KeyError)):
        with signalled_in_second_step(tmp_path, rearm) as pool:
            pool.step(noop())
        assert signal.getsignal(signal.SIGUSR2) is replacement


NUMBERS = signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGUSR1


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("number", NUMBERS, ids=lambda number: number.name)
def test_between_calls_the_handlers_are_the_users(number, workers):
    calls = [
        Pool.reset,
        lambda pool: pool.step(noop()),
        lambda pool: pool.send(np.ones(4, int)),
        Pool.recv,
        lambda pool: pool.step(noop(3)),
        lambda pool: pool.map(break_down),
    ]
    with Pool(counters(), workers=workers) as pool:
        for handler in (raising(KeyError), signal.SIG_IGN, raising(ValueError), signal.SIG_DFL):
            with handling(number, handler):
                installed = [signal.getsignal(each) for each in NUMBERS]
                for call in calls:
                    with suppress(ValueError, SimulatorError):
                        call(pool)
                    assert [signal.getsignal(each) for each in NUMBERS] == installed


@pytest.mark.parametrize(
    ("number", "handler", "error"),
    [
        (signal.SIGINT, signal.default_int_handler, KeyboardInterrupt),
        (signal.SIGALRM, raising(TimeoutError), TimeoutError),
    ],
    ids=["Ctrl-C", "timer"],
)
def test_without_workers_an_environment_is_interrupted_at_once(number, handler, error):
    went_on = []

    def stall(env):
        signal.raise_signal(number)
        went_on.append(env.index)

    with Pool(counters(on_step=when(stall, index=1)), workers=0) as pool, handling(number, handler):
        pool.reset()
        with pytest.raises(error):
            pool.step(noop())
        assert went_on == []
        assert pool.reset().obs[:, T].tolist() == [0] * 4


def test_without_workers_a_sigterm_handler_waits_for_the_end_of_the_call(tmp_path):
    hook, seen = when(lambda env: signal.raise_signal(signal.SIGTERM), index=1, t=1), []

    def save(number, frame):
        seen.append(pool.get_attr("t"))
        pool.save(tmp_path / "run")

    with (
        Pool(counters(on_step=hook), workers=0, journal=True) as pool,
        Pool(counters(), workers=0, journal=True) as other,
        handling(signal.SIGTERM, save),
    ):
        pool.reset(seed=0)
        batch = pool.step(noop())
        assert seen == [(1,) * 4]
        assert_identical(other.restore(tmp_path / "run").obs, batch.obs)
