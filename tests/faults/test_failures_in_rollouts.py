"""A failure in the middle of a rollout has the effect that it would have in that call of `step`."""

import re
import shlex
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ResetNeeded

from stepwell import PolicyOutput, Pool, WorkerDiedError
from stepwell._pool.rollouts.steps import BlockSteps
from tests.support import brittle
from tests.support.compare import assert_identical
from tests.support.envs import T, counters, noop, sample_observation, staggered, wait_for, when
from tests.support.faults import FAULTS, deadlines_for, kill, once
from tests.support.rollouts import (
    AUTOMATIC,
    ByHand,
    assert_same_batches,
    assert_same_rollout,
    noise,
    recurrent,
)
from tests.support.runs import SENSITIVE
from tests.support.scripts import environment
from tests.support.signals import handling, raising, signal_caller
from tests.support.transports import TRANSPORTS, label

automatic = pytest.mark.parametrize("mode", AUTOMATIC, ids=lambda mode: mode.value)
routes = pytest.mark.parametrize("policy_in", ["workers", "caller"])


@pytest.fixture(params=TRANSPORTS[-1:], ids=label)
def transport(request):
    """Only workers can die."""
    return request.param


def idle(obs, env_ids, episode_start):
    return noop(len(env_ids))


def collect(pool, inputs, policy=recurrent, policy_in="workers"):
    pool.reset(seed=0)
    state = np.zeros(pool.num_envs, int)
    return pool.collect(policy, len(inputs), inputs=inputs, state=state, policy_in=policy_in)


def undisturbed(inputs, **options):
    with Pool(staggered(**SENSITIVE), workers=0, **options) as plain:
        return ByHand(plain).collect(inputs)


@automatic
@pytest.mark.parametrize("name", ["exception", "kill", "sleep"])
def test_replay_hides_failures_in_steps_and_resets(transport, mode, name, tmp_path):
    fault, inputs = FAULTS[name], noise(20, 4)
    in_step = when(once(tmp_path / "step", fault.hook), index=3, t=3)
    in_reset = when(once(tmp_path / "reset", fault.hook), index=1, episode=2)
    options = {"autoreset_mode": mode, "record_episodes": True}
    env_fns = staggered(on_step=in_step, on_reset=in_reset, **SENSITIVE)
    survival = {"on_failure": "replay", **deadlines_for(fault)}
    with Pool(env_fns, **options, **survival, **transport) as pool:
        assert_same_rollout(collect(pool, inputs), undisturbed(inputs, **options))
        assert all(pool.statistics().replays[1::2])
        assert not any(pool.statistics().restarts)


@automatic
@routes
@pytest.mark.parametrize(("name", "t"), [("exception", 3), ("kill", 1), ("kill", 3)])
@pytest.mark.in_turn
def test_a_restart_gives_the_rows_of_step(transport, mode, policy_in, name, t, tmp_path):
    def build(marker):
        hook = when(once(tmp_path / marker, FAULTS[name].hook), index=3, t=t)
        options = {"autoreset_mode": mode, "on_failure": "restart", **transport}
        return Pool(staggered(on_step=hook, **SENSITIVE), **options)

    inputs = noise(9, 4)
    with build("rollout") as pool:
        rollout = collect(pool, inputs, policy_in=policy_in)
    with build("steps") as pool:
        assert_same_rollout(rollout, ByHand(pool).collect(inputs))
    assert rollout.truncated[t - 1, 3]
    assert not rollout.valid[t - 1, 3]


CHOICES = {
    "alike": lambda t, actions, obs: (
        actions,
        {"seen": obs, "none": obs[:, :0], "odd": actions > 2},
    ),
    "no record": lambda t, actions, obs: (actions.astype(np.int8), None),
    "other actions later": lambda t, actions, obs: (actions.astype("il"[t % 5 < 3]), {"seen": obs}),
    "other records later": lambda t, actions, obs: (actions, {"seen": obs.astype("fd"[t % 5 > 2])}),
    "another order": lambda t, actions, obs: (
        actions,
        dict([("a", obs), ("b", -obs)][:: t % 2 or -1]),
    ),
    "a list first": lambda t, actions, obs: (actions if t else actions.tolist(), {"seen": obs}),
    "a large record": lambda t, actions, obs: (actions, {"seen": np.tile(obs, 50)}),
    "objects": lambda t, actions, obs: (actions, {"seen": obs.astype(object)}),
    "strided": lambda t, actions, obs: (actions, {"seen": np.asfortranarray(obs.astype(">f4"))}),
}


@pytest.mark.parametrize("choose", CHOICES.values(), ids=CHOICES)
@pytest.mark.parametrize("name", [None, "exception", "kill"])
def test_what_a_policy_without_state_chose_is_all_kept(choose, name, tmp_path):
    def policy(obs, env_ids, episode_start, inputs):
        return PolicyOutput(
            *choose(int(inputs[0]), ((obs[:, 0] * 1000).astype(int) + inputs) % 5, obs)
        )

    def hook(env):
        if name and (env.index, env.t) in [(3, 1), (3, 4), (0, 9)]:
            once(tmp_path / f"{env.index} {env.t}", FAULTS[name].hook)(env)

    def run(env_fns, **options):
        with Pool(env_fns, **options) as pool:
            pool.reset(seed=0)
            inputs = np.arange(12)[:, None].repeat(4, 1)
            each = [pool.collect(policy, 12, inputs=inputs, env_ids=[3, 0, 4, 1]) for _ in range(2)]
            assert not any(pool.statistics().restarts)
            return [
                (it.obs, it.actions, {k: v.tolist() for k, v in it.record.items()}) for it in each
            ]

    survival = {"on_failure": "replay"} if name else {}
    ours = run(counters(5, 20, on_step=hook, **SENSITIVE), workers=2, **survival)
    assert_identical(ours, run(counters(5, 20, **SENSITIVE), workers=0))
    assert len(list(tmp_path.iterdir())) == (3 if name else 0)


@pytest.mark.fast_link
def test_a_policys_steps_need_no_reply_each_where_a_death_is_survived(monkeypatch):
    def add(steps, segment):
        segments.append(segment)
        original(steps, segment)

    segments, original = [], BlockSteps.add
    monkeypatch.setattr(BlockSteps, "add", add)
    with Pool(counters(2, 999), workers=1, on_failure="replay") as pool:
        pool.reset()
        rollout = pool.collect(lambda obs, *_: PolicyOutput(noop(2), {"t": obs[:, T]}), 300)
    assert rollout.record["t"][:, 1].tolist() == list(range(300))
    assert [it.stop for it in segments] == [1, 300]


@pytest.mark.in_turn
def test_deaths_between_steps_do_not_add_up_while_the_rollout_gets_on(transport, tmp_path):
    def killed_at_times(obs, env_ids, episode_start, inputs, state):
        if 0 in env_ids and inputs[0] >= 100:
            once(tmp_path / str(inputs[0]), kill)(None)
        return recurrent(obs, env_ids, episode_start, inputs, state)

    inputs = noise(12, 4)
    inputs[[0, 2, 3, 7, 11], 0] = range(100, 105)
    with Pool(staggered(**SENSITIVE), on_failure="replay", **transport) as pool:
        assert_same_rollout(collect(pool, inputs, killed_at_times), undisturbed(inputs))
        assert pool.statistics().worker_deaths == 5


@pytest.mark.in_turn
def test_a_policy_that_always_crashes_is_named_and_no_environment_is(transport):
    with Pool(counters(1), on_failure="replay", **transport) as pool:
        pool.reset()
        with pytest.raises(WorkerDiedError, match="during a call of the policy") as caught:
            pool.collect(lambda *arguments: kill(None), 3)
        assert caught.value.env_id is None
        pool.reset()
        assert pool.collect(idle, 3).valid.all()


@pytest.mark.parametrize(
    "on_failure", [pytest.param("restart", marks=pytest.mark.in_turn), "replay"]
)
def test_text_observations_survive_a_death(transport, on_failure, tmp_path):
    def build(marker):
        hook = when(once(tmp_path / marker, kill), index=3, t=3)
        env_fns = staggered(
            observation_space=spaces.Text(9), observe=sample_observation, on_step=hook
        )
        pool = Pool(env_fns, on_failure=on_failure, restart_delay=0, **transport)
        pool.reset(seed=0)
        return pool

    with build("rollout") as pool, build("steps") as other:
        assert_same_batches(pool.step_many([noop()] * 6), [other.step(noop()) for _ in range(6)])


@routes
@pytest.mark.parametrize("name", ["exception", "segfault", "hang-in-c"])
def test_a_raised_failure_needs_a_reset(transport, policy_in, name, tmp_path):
    fault = FAULTS[name]
    env_fns = counters(4, 9, on_step=when(once(tmp_path / "done", fault.hook), index=1, t=4))
    with Pool(env_fns, **deadlines_for(fault), **transport) as pool:
        pool.reset()
        with pytest.raises(fault.error, match=fault.message) as caught:
            pool.collect(idle, 8, policy_in=policy_in)
        assert caught.value.env_id == 1
        with pytest.raises(ResetNeeded):
            pool.collect(idle, 1, env_ids=[3])
        pool.reset()
        assert pool.collect(idle, 8).last_obs[:, T].tolist() == [8] * 4


def test_a_deadline_is_for_one_step_and_not_for_the_rollout_or_the_policy(transport):
    def slow_at_first(obs, env_ids, episode_start):
        time.sleep(0.7 * episode_start[0])
        return noop(1)

    env_fns = counters(1, 99, on_step=lambda env: time.sleep(0.02))
    with Pool(env_fns, step_timeout=0.5, **transport) as pool:
        pool.reset()
        assert pool.collect(slow_at_first, 50).valid.all()


def test_closing_ends_a_long_rollout(transport, caplog):
    with Pool(counters(on_step=lambda env: time.sleep(0.01)), **transport) as pool:
        pool.reset()
        pool.send_collect(idle, 20_000)
        pool.send_collect(idle, 20_000)
    assert not [record for record in caplog.records if record.name == "stepwell"]


@routes
def test_after_an_interrupt_a_checkpoint_restores(policy_in, tmp_path):
    def interrupt(env):
        signal_caller_now(env)
        time.sleep(0.2)

    signal_caller_now = signal_caller(signal.SIGUSR1)
    hook = when(once(tmp_path / "done", interrupt), index=0, t=3)
    options = {"workers": 2, "journal": True}
    with Pool(counters(4, 99, on_step=hook, **SENSITIVE), **options) as pool:
        pool.reset(seed=0)
        with (
            handling(signal.SIGUSR1, raising(KeyboardInterrupt())),
            pytest.raises(KeyboardInterrupt) as caught,
        ):
            pool.collect(idle, 9, policy_in=policy_in)
        pool.save(tmp_path / "saved")
        taken = getattr(caught.value, "steps_taken", dict.fromkeys(range(4), 9))
        assert taken[0] == (9 if policy_in == "workers" else 3)
        assert pool.restore(tmp_path / "saved").obs[:, T].tolist() == list(taken.values())


@pytest.mark.parametrize("name", ["raises_in_step", "crashes_in_step"])
def test_a_failure_file_meets_the_failure_again(name, tmp_path, caplog):
    options = {
        "workers": 1,
        "on_failure": "restart",
        "max_restarts": 99,
        "restart_delay": 0,
        "journal": True,
    }
    with Pool([getattr(brittle, name)] * 2, failure_dir=tmp_path, **options) as pool:
        pool.set_attr("goal", 1)
        pool.reset(seed=0)
        pool.step_many(np.tile([[3, 3], [4, 4]], (6, 1)))
    command = shlex.split(re.search("stepwell (replay .*)", caplog.text)[1])
    replay = [sys.executable, "-m", "stepwell", *command]
    ran = subprocess.run(replay, env=environment(), capture_output=True, text=True)
    assert "The failure happened again" in ran.stdout + ran.stderr


@automatic
@pytest.mark.parametrize(
    "on_failure", [pytest.param("restart", marks=pytest.mark.in_turn), "replay"]
)
@pytest.mark.parametrize("t", [1, 3, 5])
def test_given_actions_lose_no_step_to_a_death(transport, mode, on_failure, t, tmp_path):
    def build(marker):
        hook = when(once(tmp_path / marker, kill), index=3, t=t)
        options = {"autoreset_mode": mode, "on_failure": on_failure, **transport}
        pool = Pool(staggered(on_step=hook, **SENSITIVE), **options)
        pool.reset(seed=0)
        return pool

    actions = noise(5, 4)
    with build("rollout") as pool, build("steps") as other:
        assert_same_batches(pool.step_many(actions), [other.step(it) for it in actions])
        assert_same_batches(pool.step_many(actions), [other.step(it) for it in actions])


@pytest.mark.parametrize("t", [3, 4, 5, 6, 9])
def test_a_death_while_a_large_state_divides_a_rollout_changes_nothing(transport, t, tmp_path):
    def counting(obs, env_ids, episode_start, state):
        return PolicyOutput(state[:, 0].astype(int) % 5, state=state + 1)

    env_fns = counters(2, 99, on_step=when(once(tmp_path / "done", kill), index=1, t=t))
    with Pool(env_fns, on_failure="replay", **transport) as pool:
        pool.reset(seed=0)
        rollout = pool.collect(counting, 10, state=np.zeros((2, 1 << 18)))
    assert rollout.actions[:, 1].tolist() == [0, 1, 2, 3, 4] * 2
    assert rollout.obs[:, 1, T].tolist() == list(range(10))
    assert (rollout.state == 10).all()


def test_a_reset_that_is_queued_behind_a_rollout_does_not_seed_it(transport, tmp_path):
    def hook(env):
        wait_for(tmp_path / "go")(env)
        when(once(tmp_path / "done", kill), index=3, t=2)(env)

    options = {"seeding": "episode", "on_failure": "replay"}
    inputs, state = noise(12, 4), np.zeros(4, int)
    with Pool(staggered(on_step=hook, **SENSITIVE), **options, **transport) as pool:
        pool.reset(seed=0)
        pending = pool.send_collect(recurrent, 12, inputs=inputs, state=state)
        pool.send_reset(seed=1)
        (tmp_path / "go").touch()
        assert_same_rollout(pending.result(), undisturbed(inputs, **options))


@pytest.mark.parametrize("name", ["exception", "kill"])
def test_the_late_result_of_a_failed_rollout_leaves_a_later_reset_alone(transport, name, tmp_path):
    fault = FAULTS[name]
    env_fns = counters(4, 9, on_step=when(once(tmp_path / "done", fault.hook), index=1, t=2))
    with Pool(env_fns, **transport) as pool:
        pool.reset()
        pending = pool.send_collect(idle, 4)
        pool.observe()
        pool.reset()
        with pytest.raises(fault.error):
            pending.result()
        assert pool.step(noop()).obs[:, T].tolist() == [1] * 4
