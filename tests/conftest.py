import asyncio
import gc
import importlib.util
import inspect
import sys
from multiprocessing import forkserver, resource_tracker

import pytest
from gymnasium.vector import AutoresetMode
from hypothesis import HealthCheck, is_hypothesis_test, settings

from stepwell._pool import assembly
from stepwell._tools.loopback_ray import keep_ray_on_loopback
from tests.support import leaks
from tests.support.transports import ON_RAY, PORTABLE, TRANSPORTS, label

pytest_plugins = ["tests.support.skipping"]

if importlib.util.find_spec("ray"):
    keep_ray_on_loopback()

# The fixtures that examples share hold only constants, and the leak check rightly spans them all.
settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=2 if ON_RAY else 15,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
# For a longer search, with new examples each time: pytest --hypothesis-profile=thorough
settings.register_profile(
    "thorough", settings.get_profile("repeatable"), derandomize=False, max_examples=500
)
settings.load_profile("repeatable")


@pytest.fixture(params=TRANSPORTS, ids=label)
def transport(request):
    """Pool options for each transport, started as users start it."""
    return request.param


@pytest.fixture(autouse=ON_RAY or PORTABLE)
def _forks_where_the_link_is_what_is_tested(request, monkeypatch):
    """There the default is fresh interpreters, which take too long for every test of a link."""
    if request.path.parent.name not in ("platforms", "on_ray"):
        new_group = assembly.new_group

        def forking(factories, options):
            return new_group(factories, {**options, "context": options["context"] or "fork"})

        monkeypatch.setattr(assembly, "new_group", forking)


@pytest.fixture(params=AutoresetMode, ids=lambda mode: mode.value)
def mode(request):
    return request.param


@pytest.fixture(scope="session", autouse=ON_RAY)
def cluster():
    """Two real Ray nodes."""
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    for _ in range(2):
        cluster.add_node(num_cpus=4, include_dashboard=False, object_store_memory=200 << 20)
    ray.init(address=cluster.address, log_to_driver=False)
    yield cluster
    ray.shutdown()
    cluster.shutdown()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs each `async def` test on an event loop of its own."""
    if inspect.iscoroutinefunction(test := pyfuncitem.obj):
        asyncio.run(test(*[pyfuncitem.funcargs[it] for it in inspect.signature(test).parameters]))
        return True
    return None


def _is_unfit_for_threads(item):
    # With threads, a held GIL takes half a minute to notice. test_subworkers.py shortens that.
    is_in_turn = item.get_closest_marker("in_turn") or "hang-in-c" in item.name
    return is_in_turn and "threads:True" in item.name


def pytest_addoption(parser):
    parser.addoption(
        "--every-combination",
        action="store_true",
        help="run every combination of a test's parameters in workers, as in the caller",
    )


def _without_repeats_in_workers(items):
    """Keeps each value of each parameter on each transport, and every combination in the caller."""
    seen = set()
    for item in items:
        values = getattr(getattr(item, "callspec", None), "params", {})
        transport = values.get("transport", {})
        if transport.get("threads") and is_hypothesis_test(item.obj):
            continue  # Generated values take the same way there as in any worker.
        test = item.path, getattr(item, "originalname", None), label(transport)
        pairs = {(*test, name, id(value)) for name, value in values.items()}
        if not (transport.get("workers") and pairs <= seen):
            seen |= pairs
            yield item


def pytest_collection_modifyitems(config, items):
    """Starting an actor is slow, so on Ray only the tests of a transport, or of Ray, are run."""
    items[:] = [it for it in items if not _is_unfit_for_threads(it)]
    if not config.getoption("every_combination"):
        items[:] = _without_repeats_in_workers(items)
    if ON_RAY:
        items[:] = [
            it for it in items if "transport" in it.fixturenames or it.path.parent.name == "on_ray"
        ]
        for item in items:
            item.add_marker(
                pytest.mark.filterwarnings(
                    "ignore::ResourceWarning",
                    "ignore::FutureWarning",
                    "ignore::pytest.PytestUnraisableExceptionWarning",
                )
            )


@pytest.fixture(scope="session")
def _multiprocessing_helpers():
    """These live as long as the interpreter, so start them before any test can be blamed."""
    resource_tracker.ensure_running()
    forkserver.ensure_running()


@pytest.fixture(autouse=sys.platform == "linux" and not ON_RAY)
def _nothing_left_behind(request, _multiprocessing_helpers):
    before, failures = leaks.resources(), request.session.testsfailed
    yield
    if request.node.get_closest_marker("may_hold"):
        return
    if request.session.testsfailed > failures:
        return  # The failure's traceback keeps the test's objects alive.
    leaked = leaks.leaked_since(before)
    assert not leaked, f"the test left behind: {sorted(leaked)}"


@pytest.fixture(autouse=True)
def _no_python_in_garbage_collections():
    """Hypothesis leaves a callback there, and a KeyboardInterrupt that is raised in it is lost."""
    gc.callbacks[:] = [it for it in gc.callbacks if "gc_cumulative_time" not in repr(it)]


def pytest_collection_finish():
    """A fork that collects garbage copies every page of objects that it looks at."""
    gc.collect()
    gc.freeze()
