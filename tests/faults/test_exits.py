"""`sys.exit()` and `breakpoint()` in an environment."""

import asyncio
import signal
import sys

import pytest

from stepwell import EnvExitError, Pool, StepwellError, WorkerDiedError
from tests.support.envs import counters, noop, when
from tests.support.faults import call_exit


def cancel(env):
    raise asyncio.CancelledError


@pytest.mark.parametrize("leave", [call_exit, cancel])
def test_it_is_blamed_filed_and_counted_like_any_failure(leave, transport, tmp_path):
    env_fns = counters(on_step=when(leave, index=2))
    options = {"on_failure": "restart", "max_restarts": 1, "journal": True, "failure_dir": tmp_path}
    with Pool(env_fns, autoreset_mode="SameStep", **options, **transport) as pool:
        pool.reset()
        assert pool.step(noop()).valid.tolist() == [True, True, False, True]
        with pytest.raises(EnvExitError, match="Gave up after 2 failures") as caught:
            pool.step(noop())
    assert caught.value.env_id == 2
    assert isinstance(caught.value, WorkerDiedError)
    assert isinstance(caught.value, StepwellError)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("handler", [lambda number, frame: sys.exit(9), lambda *_: sys.exit(9)])
def test_without_workers_a_signal_handler_of_the_script_still_ends_it(handler):
    env_fns = counters(1, on_step=lambda env: signal.raise_signal(signal.SIGTERM))
    former = signal.signal(signal.SIGTERM, handler)
    try:
        with Pool(env_fns, workers=0, on_failure="restart") as pool:
            pool.reset()
            with pytest.raises(SystemExit):
                pool.step(noop(1))
    finally:
        signal.signal(signal.SIGTERM, former)


def test_a_breakpoint_in_a_worker_names_the_remedy(monkeypatch):
    def stop(env):
        breakpoint()
        return env

    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    with Pool(counters(1, on_step=stop)) as pool:
        pool.reset()
        with pytest.raises(Exception, match="pass workers=0"):
            pool.step(noop(1))
