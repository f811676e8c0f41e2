"""Generated spaces, infos and call sequences give the reference's results."""

from contextlib import ExitStack, closing
from functools import partial

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st

import stepwell
from tests.support import strategies
from tests.support.compare import assert_identical
from tests.support.envs import Counter, sample_observation, staggered
from tests.support.reference import assert_matches_sync, assert_same_run, tour


@given(space=strategies.any_space, mode=strategies.modes)
def test_any_observation_space(transport, space, mode):
    env_fns = staggered(3, observation_space=space, observe=sample_observation)
    assert_matches_sync(env_fns, tour(3, steps=3), mode, transport)


@given(space=strategies.any_space, mode=strategies.modes)
def test_any_action_space(transport, space, mode):
    env_fns = staggered(3, action_space=space)
    with (
        stepwell.AsyncVectorEnv(env_fns, autoreset_mode=mode, **transport) as engine,
        closing(SyncVectorEnv(env_fns, autoreset_mode=mode)) as reference,
    ):
        assert_same_run(engine, reference, tour(3, steps=3))
        assert_identical(engine.get_attr("actions"), reference.get_attr("actions"), "actions")


@given(infos=strategies.regular_infos, mode=strategies.modes)
def test_any_infos_that_the_reference_can_hold(transport, infos, mode):
    def inform(env):
        return infos[(env.index + env.episode + 2 * env.t) % len(infos)]

    assert_matches_sync(staggered(5, inform=inform), tour(5, steps=4), mode, transport)


@given(data=st.data(), lengths=st.lists(st.integers(1, 4), min_size=2, max_size=7))
def test_any_sequence_of_steps_and_resets(transport, mode, data, lengths):
    def inform(env):
        return {"draw": env.np_random.random(), "reset": repr((env.seeds[-1], env.options[-1]))}

    env_fns = [
        partial(Counter, index, length, truncate=index % 3 == 1, inform=inform)
        for index, length in enumerate(lengths)
    ]
    calls = data.draw(strategies.call_sequences(len(lengths)))
    assert_matches_sync(env_fns, calls, mode, transport)


subsets = st.lists(st.integers(0, 4), min_size=1, unique=True)
subset_calls = st.lists(
    st.tuples(st.sampled_from(["step", "step", "step", "reset"]), subsets), min_size=8, max_size=25
)


@given(calls=subset_calls, mode=st.sampled_from([AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP]))
def test_any_subsets_behave_as_separate_environments(transport, calls, mode):
    env_fns = staggered(5, pay=lambda env: env.actions[-1] + env.np_random.random())
    with ExitStack() as stack:
        pool = stack.enter_context(stepwell.Pool(env_fns, autoreset_mode=mode, **transport))
        singles = [
            stack.enter_context(closing(SyncVectorEnv([env_fn], autoreset_mode=mode)))
            for env_fn in env_fns
        ]
        pool.reset(seed=3)
        for index, single in enumerate(singles):
            single.reset(seed=3 + index)

        for method, env_ids in calls:
            if method == "reset":
                actual = [pool.reset(env_ids).obs]
                rows = [singles[index].reset()[:1] for index in env_ids]
            else:
                batch = pool.step(np.array(env_ids), env_ids)
                actual = [batch.obs, batch.rewards, batch.terminated, batch.truncated]
                rows = [singles[index].step(np.array([index]))[:4] for index in env_ids]
            assert_identical(actual, [np.concatenate(part) for part in zip(*rows, strict=True)])
