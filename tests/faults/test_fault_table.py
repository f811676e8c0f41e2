"""Every kind of fault at every stage, in a worker and in a spare's process."""

import traceback

import pytest

from stepwell import Pool
from tests.support.envs import T, counters, noop, when
from tests.support.faults import FAULTS, Faulty, deadlines_for, once

pytestmark = pytest.mark.timeout(30)


def whole_life(stage, hook, **options):
    """Meets `hook` at `stage` in environment 2. Returns the pool's statistics."""
    hook = when(hook, index=2)
    names = {"construction": "on_init", "call": "on_unused"}
    hooks = {} if stage == "call" else {names.get(stage, f"on_{stage}"): hook}
    env_fns = [lambda index=index: Faulty(index, **hooks) for index in range(4)]
    with Pool(env_fns, workers=2, **options) as pool:
        pool.reset()
        for _ in range(5):
            pool.step(noop())
        pool.call("run", (hook if stage == "call" else lambda env: None,))
        assert [frame[0, 0, 0] for frame in pool.render()] == [0, 1, 2, 3]
        pool.reset()
        assert pool.step(noop()).obs[:, T].tolist() == [1] * 4
        return pool.statistics()


@pytest.fixture(params=FAULTS)
def fault(request):
    return FAULTS[request.param]


def is_hang(fault):
    return bool(deadlines_for(fault))


def assert_names_the_cause(caught, fault, stage):
    report = "".join(traceback.format_exception(caught.value))
    assert caught.value.env_id == 2
    assert f"{stage} of environment 2" in report or f"environment 2 during {stage}" in report
    if fault.hook.__name__ not in ("kill", "leave"):  # Those two leave no trace.
        assert fault.hook.__name__ in report


@pytest.mark.parametrize("stage", ["construction", "reset", "step", "call", "render", "close"])
def test_raise_says_what_happened_and_where(fault, stage, caplog):
    if stage == "close" and is_hang(fault):
        whole_life(stage, fault.hook, **deadlines_for(fault))
        assert "Environment 2 is holding up close()" in caplog.text
        assert fault.hook.__name__ in caplog.text
        return
    with pytest.raises(fault.error, match=fault.message) as caught:
        whole_life(stage, fault.hook, **deadlines_for(fault))
    assert_names_the_cause(caught, fault, stage)


@pytest.mark.parametrize("stage", ["construction", "reset", "step"])
def test_with_prefetch_too(fault, stage):
    with pytest.raises(fault.error, match=fault.message) as caught:
        whole_life(stage, fault.hook, prefetch=1, **deadlines_for(fault))
    assert_names_the_cause(caught, fault, stage)


@pytest.mark.parametrize("prefetch", [0, 1])
@pytest.mark.parametrize("stage", ["construction", "reset", "step"])
def test_restart_carries_on(fault, stage, prefetch, tmp_path, caplog):
    hook = once(tmp_path / "done", fault.hook)
    seen = whole_life(stage, hook, on_failure="restart", prefetch=prefetch, **deadlines_for(fault))
    assert seen.exceptions + seen.worker_deaths + seen.timeouts == 1
    alone = prefetch or not (seen.worker_deaths or seen.timeouts)
    assert seen.restarts == (0, 0, 1, 0 if alone else 1)
    (record,) = caplog.records
    assert fault.message in record.getMessage()
    assert "\n" not in record.getMessage()


@pytest.mark.parametrize("name", ["kill", "sleep"])
def test_restart_repeats_a_call_that_lost_its_worker(name, tmp_path):
    hook = once(tmp_path / "done", FAULTS[name].hook)
    seen = whole_life("render", hook, on_failure="restart", **deadlines_for(FAULTS[name]))
    assert seen.restarts == (0, 0, 1, 1)


@pytest.mark.parametrize("name", ["exception", "kill"])
@pytest.mark.parametrize("stage", ["construction", "reset"])
def test_a_fault_that_keeps_coming_ends_in_the_original_error(name, stage, caplog):
    fault = FAULTS[name]
    with pytest.raises(fault.error, match=fault.message) as caught:
        whole_life(stage, fault.hook, on_failure="restart", max_restarts=2, restart_delay=0)
    assert len(caplog.records) == 2
    assert "Gave up after 3 failures" in caught.value.__notes__[-1]


@pytest.mark.parametrize("prefetch", [0, 1])
def test_reset_makes_the_pool_usable_again(fault, prefetch, tmp_path):
    env_fns = counters(on_step=when(once(tmp_path / "done", fault.hook), index=2))
    options = {"workers": 2, "prefetch": prefetch, **deadlines_for(fault)}
    with Pool(env_fns, **options) as pool:
        pool.set_attr("goal", [5, 6, 7, 8])
        pool.reset()
        with pytest.raises(fault.error):
            pool.step(noop())
        with pytest.raises(Exception, match="must be reset"):
            pool.step(noop())
        for _ in range(3):
            pool.reset()
            assert pool.step(noop()).obs[:, T].tolist() == [1] * 4
            assert pool.get_attr("goal") == (5, 6, 7, 8)
