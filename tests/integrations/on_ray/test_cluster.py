"""What is particular to a cluster: placement, lost nodes and freeing."""

import json
import os
import time

import psutil
import pytest

from stepwell import Pool, WorkerDiedError
from tests.support.compare import assert_identical
from tests.support.envs import T, counters, noop, wait_for, when
from tests.support.faults import FAULTS, deadlines_for, once, pid
from tests.support.rollouts import assert_same_batches, noise
from tests.support.runs import SENSITIVE, play
from tests.support.scripts import run_python
from tests.support.transports import ON_RAY

pytestmark = pytest.mark.skipif(not ON_RAY, reason="needs STEPWELL_TEST_BACKEND=ray")

RAY = {"backend": "ray", "context": "fork"}


def wait_until(condition):
    deadline = time.monotonic() + 15
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def free_cpus():
    import ray

    return ray.available_resources().get("CPU", 0)


@pytest.fixture(autouse=True)
def _every_actor_is_freed():
    wait_until(lambda: free_cpus() == 8)
    yield
    wait_until(lambda: free_cpus() == 8)


@pytest.fixture
def third_node(cluster):
    node = cluster.add_node(num_cpus=4, resources={"licence": 1}, object_store_memory=200 << 20)
    wait_until(lambda: free_cpus() == 12)
    yield node
    if node in cluster.worker_nodes:
        cluster.remove_node(node)


def actors_of(pool):
    return pool.map(lambda env: os.getppid())


def test_each_node_has_one_actor_whose_cores_ray_knows_of():
    with Pool(counters(12), backend="ray") as pool:
        assert len(set(pool.worker_of)) == 8
        actors = actors_of(pool)
        assert len(set(actors)) == 2
        assert set(pool.map(lambda env: os.environ["OMP_NUM_THREADS"])) == {"1"}
        wait_until(lambda: free_cpus() == 0)
        workers = pool.map(pid)
    wait_until(lambda: not any(map(psutil.pid_exists, workers + actors)))


def test_a_step_is_one_call_to_each_node(monkeypatch):
    from stepwell._backends.ray.remote import RemoteNode

    with Pool(counters(8), workers=4, **RAY) as pool:
        pool.reset()
        calls, exchange = [], RemoteNode._exchange
        monkeypatch.setattr(RemoteNode, "_exchange", lambda *a: calls.append(a[1]) or exchange(*a))
        for _ in range(10):
            pool.step(noop(8))
        assert [len(posts) for posts in calls if posts] == [2] * 20


def test_actors_get_their_resources_and_runtime_env(third_node):
    options = {"resources": {"licence": 1}, "runtime_env": {"env_vars": {"LEVEL": "9"}}}
    with Pool(counters(), ray_options=options, **RAY) as pool:
        assert pool.map(lambda env: os.environ["LEVEL"]) == ("9",) * 4
        assert len(set(actors_of(pool))) == 1


@pytest.mark.parametrize(
    ("options", "workers", "missing"),
    [({}, 9, "9 workers need 9 CPU, and 8 are free"), ({"num_gpus": 1}, "auto", "needs 1 GPU")],
)
def test_asking_for_too_much_says_what_is_missing(options, workers, missing):
    with pytest.raises(RuntimeError, match=f"within 0.5 s: .*{missing}"):
        Pool(counters(9), workers=workers, ray_options={"wait": 0.5, **options}, **RAY)


def test_a_slow_worker_does_not_hold_up_its_node(tmp_path):
    with Pool(
        counters(on_reset=when(wait_for(tmp_path / "go"), index=0)), workers=4, **RAY
    ) as pool:
        pool.send_reset()
        turns = [0] * 4
        while min(turns[1:]) < 20:
            ready = pool.recv(1).env_ids
            turns = [count + (env_id in ready) for env_id, count in enumerate(turns)]
            pool.send(noop(len(ready)), ready)
        (tmp_path / "go").touch()
        assert (turns[0], len(pool.recv())) == (0, 4)


def test_an_answer_that_an_interrupt_has_lost_is_fetched_again():
    with Pool(counters(), workers=2, **RAY) as pool:
        pool.reset()
        pool.send(noop())
        for node in pool._group.backend._nodes:
            node.calls.clear()
        assert pool.recv(timeout=20).obs[:, T].tolist() == [1] * 4


@pytest.mark.parametrize("name", ["unpicklable", "segfault", "hang-in-c"])
def test_a_fault_on_a_node_is_reported_like_a_local_one(name, tmp_path):
    fault = FAULTS[name]
    env_fns = counters(on_step=when(once(tmp_path / "done", fault.hook), index=2))
    with Pool(env_fns, workers=2, **RAY, **deadlines_for(fault)) as pool:
        pool.reset()
        with pytest.raises(fault.error, match=fault.message) as caught:
            pool.step(noop())
        assert caught.value.env_id == 2
        assert name == "unpicklable" or fault.hook.__name__ in str(caught.value)
        pool.reset()
        assert pool.step(noop()).valid.all()


def test_raise_survives_a_lost_node_once_it_is_reset(cluster, third_node):
    with Pool(counters(6), workers=3, **RAY) as pool:
        pool.reset()
        cluster.remove_node(third_node, allow_graceful=False)
        with pytest.raises(WorkerDiedError, match="lost with its Ray actor"):
            play(pool, 20_000)  # The actor outlives its node for a moment.
        pool.reset()
        assert pool.step(noop(6)).obs[:, T].tolist() == [1] * 6


def test_restart_ends_just_the_episodes_of_a_lost_node(cluster, third_node):
    with Pool(counters(6, 99), workers=3, on_failure="restart", **RAY) as pool:
        play(pool, 2, seed=0)
        cluster.remove_node(third_node)
        batch = pool.step(noop(6))
        assert sorted(batch.obs[:, T].tolist()) == [2, 2, 3, 3, 3, 3]
        assert batch.truncated.tolist() == (batch.obs[:, T] == 2).tolist()
        assert len(set(actors_of(pool))) == 2


def test_replay_hides_a_lost_node_actor_or_worker(cluster, third_node):
    env_fns, options = counters(6, 7, **SENSITIVE), {"record_episodes": True}
    with (
        Pool(env_fns, workers=3, on_failure="replay", **options, **RAY) as broken,
        Pool(env_fns, workers=0, **options) as whole,
    ):
        assert_identical(play(broken, 10, seed=0), play(whole, 10, seed=0))
        for mishap in (
            lambda: cluster.remove_node(third_node),
            lambda: psutil.Process(actors_of(broken)[0]).kill(),
            lambda: psutil.Process(broken.map(pid)[5]).kill(),
        ):
            mishap()
            assert_identical(play(broken, 11), play(whole, 11))
        assert broken.statistics().worker_deaths >= 3


def test_a_program_joins_the_cluster_that_ray_address_names(cluster, tmp_path):
    code = """
import gymnasium as gym, ray, stepwell
from tests.support.envs import Counter

class Mine(Counter): pass

gym.register("Mine-v0", Mine, disable_env_checker=True)
envs = stepwell.make_vec("Mine-v0", 2, vector_kwargs={"backend": "ray"})
print(len([node for node in ray.nodes() if node["Alive"]]), envs.reset()[0].shape)
"""
    variables = {"RAY_ADDRESS": cluster.address}
    assert run_python("-c", code, cwd=tmp_path, variables=variables) == ["2 (2, 3)"]


def test_bench_starts_a_cluster_of_its_own(tmp_path):
    options = "--backend=ray", "--no-peers", "--rounds=1", "--json"
    command = "-m", "stepwell", "bench", "CartPole-v1", *options
    rows = json.loads("".join(run_python(*command, cwd=tmp_path)))["results"]
    assert [(row["name"], row["status"]) for row in rows][1] == ("Stepwell on Ray", "ok")


def test_a_rollout_is_one_call_to_each_node(monkeypatch):
    from stepwell._backends.ray.remote import RemoteNode

    with Pool(counters(8), workers=4, **RAY) as pool:
        pool.reset()
        calls, exchange = [], RemoteNode._exchange
        monkeypatch.setattr(RemoteNode, "_exchange", lambda *a: calls.append(a[1]) or exchange(*a))
        assert len(pool.step_many([noop(8)] * 50)) == 50
        assert [len(posts) for posts in calls if posts] == [2, 2]


def test_a_rollout_is_taken_again_when_its_node_is_lost(cluster, third_node, tmp_path):
    def pause(env):
        (tmp_path / f"reached {env.index}").touch()
        wait_for(tmp_path / "go")(env)

    actions = noise(9, 6)
    env_fns = counters(6, 20, on_step=when(pause, t=7), **SENSITIVE)
    with Pool(env_fns, workers=3, on_failure="replay", **RAY) as pool:
        pool.reset(seed=0)
        pool.step_many(actions[:3])
        actors = [psutil.Process(actor) for actor in set(actors_of(pool))]
        pending = pool.send_collect(lambda *_, inputs: inputs, 6, inputs=actions[3:])
        wait_until(lambda: len(list(tmp_path.glob("reached*"))) == 3)
        cluster.remove_node(third_node, allow_graceful=False)
        # An actor outlives its node for a moment, in which it could finish the rollout.
        wait_until(lambda: psutil.wait_procs(actors, timeout=0)[0])
        (tmp_path / "go").touch()
        rollout = pending.result()
        assert pool.statistics().worker_deaths == 1
    with Pool(env_fns, workers=0) as plain:
        plain.reset(seed=0)
        assert_same_batches(rollout, [plain.step(own) for own in actions][3:])
