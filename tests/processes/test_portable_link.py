"""The primitives that macOS and Windows get, tried on Linux."""

import pytest

from stepwell import Pool
from stepwell._transport.process import transport
from stepwell._transport.process.pipe import PipeMedium
from tests.support.envs import counters, noop, staggered, when
from tests.support.faults import FAULTS, deadlines_for
from tests.support.reference import assert_matches_sync, tour


@pytest.fixture(autouse=True)
def _pipes(monkeypatch):
    monkeypatch.setattr(transport, "new_medium", PipeMedium)


def test_it_equals_the_reference(mode):
    env_fns = staggered(inform=lambda env: {"large": b"x" * 300_000, "t": env.t})
    assert assert_matches_sync(env_fns, tour(4), mode, {"workers": 2, "context": "spawn"})


@pytest.mark.parametrize("name", ["segfault", "sleep"])
def test_it_reports_a_lost_worker_and_where_it_was(name):
    fault = FAULTS[name]
    env_fns = counters(on_step=when(fault.hook, index=2))
    with Pool(env_fns, workers=2, context="spawn", **deadlines_for(fault)) as pool:
        pool.reset()
        with pytest.raises(fault.error, match=fault.hook.__name__):
            pool.step(noop())
