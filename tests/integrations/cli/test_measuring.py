"""What the figures rest on: the counting, the pairing and the handling of broken peers."""

import json
import os
import signal
from functools import partial

import psutil
import pytest
from cli_envs import Corridor, crash, hang
from threadpoolctl import threadpool_info

from benchmarks.timing import compare
from stepwell import usable_cores
from stepwell._backends.process import maths_threads
from stepwell._tools import race
from stepwell._tools.bench.measure import Schedule, measure
from stepwell._tools.bench.peers import peers
from stepwell._tools.contenders import Contender, limit_contender, stepwell_contender
from stepwell._tools.loopback_ray import keep_ray_on_loopback
from stepwell._tools.paired import median, paired_ratio
from stepwell._tools.stepper import Stepper
from stepwell._tools.workload import Workload


def count_transitions(build, workload, calls=10):
    """The transitions that a stepper reports, and those that its environments really made."""
    stepper = build(workload)
    before = Corridor.steps_taken
    reported = sum(stepper.run(seconds=0)[0] for _ in range(calls))
    stepper.close()
    return reported, Corridor.steps_taken - before


def test_the_bare_loops_step_every_environment_once_per_call():
    workload = Workload.probe(Corridor, 5)
    counts = [count_transitions(build, workload) for build in limit_contender(5).builders]
    assert [sum(column) for column in zip(*counts, strict=True)] == [50, 50]


def test_same_step_autoreset_has_no_filler_rows():
    workload = Workload.probe(Corridor, 5)
    (sync,) = peers(workload)[0].builders
    assert count_transitions(sync, workload) == (50, 50)


def test_filler_rows_are_not_counted():
    pytest.importorskip("mo_gymnasium")
    workload = Workload.probe(partial(Corridor, objectives=2), 5)
    (next_step_sync,) = peers(workload)[0].builders
    assert count_transitions(next_step_sync, workload) == (40, 40)


def stepping_with(step, workload):
    return Stepper(step, lambda: None, workload.action_batches, workload.num_envs)


class ReadOnArrival:
    def __reduce__(self):
        return os.getenv, ("PREPARED",)


def prepare():
    os.environ["PREPARED"] = "before"


def noting(note, workload):
    return Stepper(len, lambda: None, workload.action_batches, workload.num_envs, note=note)


def test_a_contender_prepares_its_process_before_anything_of_the_users_is_loaded(monkeypatch):
    contender = Contender("Prepared", [partial(noting, ReadOnArrival())], prepare=prepare)
    report = measure(Workload.probe(Corridor, 1), [contender], Schedule(1, 0.01))
    assert report.results[0].note == "before"
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    assert stepwell_contender(backend="ray").prepare is keep_ray_on_loopback


def test_peers_that_crash_or_hang_are_reported_and_no_process_is_left(monkeypatch):
    monkeypatch.setattr(race, "HANG_SECONDS", 1.0)
    broken = [Contender(step.__name__, [partial(stepping_with, step)]) for step in (crash, hang)]
    children = set()

    def note_children(activity, fraction):
        children.update(set(psutil.Process().children()) - earlier)

    earlier = set(psutil.Process().children())
    schedule = Schedule(rounds=2, turn_seconds=0.01)
    report = measure(Workload.probe(Corridor, 1), broken, schedule, note_children)

    assert [(result.status, result.note) for result in report.results] == [
        ("failed", "its process died with exit code -9"),
        ("failed", "hung while stepping"),
    ]
    assert len(report.limit.rates) == 2
    assert len(children) >= 3
    left = [child.cmdline()[-1] for child in children if child.is_running()]
    assert all("resource_tracker" in command for command in left)


def set_up_of_this_process():
    numbers = signal.SIGINT, signal.SIGTERM
    return {
        "variables": {name: os.environ.get(name) for name in maths_threads.VARIABLES},
        "threads": {it["filepath"]: it["num_threads"] for it in threadpool_info()},
        "handlers": [repr(signal.getsignal(number)) for number in numbers],
        "cores": usable_cores(),
    }


def noting_its_set_up(workload):
    stepper = stepping_with(lambda actions: None, workload)
    stepper.note = json.dumps(set_up_of_this_process())
    return stepper


def test_a_contender_has_the_threads_and_signal_handlers_of_a_plain_program():
    contender, schedule = Contender("Any", [noting_its_set_up]), Schedule(1, turn_seconds=0.01)
    (result,) = measure(Workload.probe(Corridor, 1), [contender], schedule).results

    theirs, ours = json.loads(result.note), set_up_of_this_process()
    assert theirs["threads"].items() <= ours["threads"].items()
    assert (theirs["variables"], theirs["cores"]) == (ours["variables"], ours["cores"])
    assert theirs["handlers"] == [repr(signal.default_int_handler), repr(signal.SIG_DFL)]


def test_a_spent_time_limit_leaves_one_round():
    report = measure(Workload.probe(Corridor, 1), [], Schedule(turn_seconds=0.01, time_limit=0))
    assert report.rounds == len(report.limit.rates) == 1


@pytest.mark.parametrize(
    ("count", "low", "high", "confidence"),
    [(1, 1, 1, 0), (5, 1, 5, 0.9375), (9, 2, 8, 0.9609), (20, 6, 15, 0.9586)],
)
def test_the_interval_is_the_sign_tests(count, low, high, confidence):
    estimate = median(range(count, 0, -1))
    assert (estimate.median, estimate.low, estimate.high) == ((count + 1) / 2, low, high)
    assert estimate.confidence == pytest.approx(confidence, abs=1e-4)


def test_pairing_cancels_drift():
    estimate = paired_ratio([1, 50, 4], [2, 100, 8])
    assert estimate.low == estimate.high == 0.5


def test_compare_warms_up_and_alternates():
    calls = []

    def trial(name, value):
        calls.append(name)
        return value

    estimate = compare(partial(trial, "a", 3.0), partial(trial, "b", 2.0), rounds=3)
    assert "".join(calls) == "ab" + "ab" + "ba" + "ab"
    assert estimate.median == 1.5
