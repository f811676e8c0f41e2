"""What happens around the end of an episode, in each autoreset mode."""

import numpy as np
from gymnasium.vector import AutoresetMode

from stepwell import AsyncVectorEnv, Pool
from tests.support.envs import EPISODE, T, counters, noop, staggered


def test_the_last_observation_is_there_for_exactly_those_that_ended(mode, transport):
    with Pool(staggered(truncate=True), autoreset_mode=mode, **transport) as pool:
        pool.reset()
        seen = []
        for _ in range(5):
            batch = pool.step(noop())
            ended = np.flatnonzero(batch.truncated).tolist()
            assert not batch.terminated.any()
            last = batch.obs
            if mode is AutoresetMode.SAME_STEP:
                last = batch.infos.get("final_obs", [None] * 4)
                assert [index for index in range(4) if last[index] is not None] == ended
                assert np.flatnonzero(batch.infos.get("_final_obs", [])).tolist() == ended
            elif mode is AutoresetMode.DISABLED and ended:
                pool.reset(ended)
            seen += [last[index].tolist() for index in ended]

    assert [obs for obs in seen if obs[EPISODE] == 0] == [[i, 0, 2 + i] for i in range(4)]
    assert [obs for obs in seen if obs[EPISODE] != 0] == [[0, 1, 2]]


def test_valid_rows_are_exactly_the_real_steps(transport):
    with Pool(counters(length=3), **transport) as pool:
        previous, valid_rows = pool.reset(), 0
        assert not previous.valid.any()
        for _ in range(12):
            batch = pool.step(noop())
            same_episode = batch.obs[:, EPISODE] == previous.obs[:, EPISODE]
            assert batch.valid.tolist() == same_episode.tolist()
            previous, valid_rows = batch, valid_rows + batch.valid.sum()
        assert valid_rows == sum(map(len, pool.get_attr("actions"))) == 36


def test_every_same_step_row_is_valid(transport):
    with Pool(staggered(), autoreset_mode="SameStep", **transport) as pool:
        pool.reset()
        assert all(pool.step(noop()).valid.all() for _ in range(6))


def test_a_reset_cancels_the_pending_autoreset(transport):
    with Pool(counters(length=2), **transport) as pool:
        pool.reset()
        pool.step(noop())
        assert pool.step(noop()).terminated.all()
        pool.reset()
        batch = pool.step(noop())
    assert batch.obs[:, T].tolist() == [1] * 4
    assert batch.rewards.tolist() == [1] * 4


def test_a_reset_leaves_nothing_of_the_last_step_in_its_rows(transport):
    with Pool(counters(length=1), **transport) as pool:
        pool.reset()
        pool.step(noop())
        batch = pool.reset()
    assert not np.any([batch.rewards, batch.terminated, batch.truncated, batch.valid])


def test_the_last_info_is_where_gymnasium_looks_for_it(mode, transport):
    env_fns = staggered(inform=lambda env: {"success": True} if env.t == env.length else {})
    with AsyncVectorEnv(env_fns, autoreset_mode=mode, **transport) as envs:
        envs.reset()
        assert envs.step(noop())[4] == {}
        infos = envs.step(noop())[4]
    if mode is AutoresetMode.SAME_STEP:
        assert "success" not in infos
        infos = infos["final_info"]
    assert infos["success"].tolist() == infos["_success"].tolist() == [True, False, False, False]


def test_the_list_form_holds_the_ending_beside_the_new_info(transport):
    env_fns = staggered(inform=lambda env: {"t": env.t})
    with Pool(env_fns, autoreset_mode="SameStep", **transport) as pool:
        pool.reset()
        pool.step(noop())
        ended, *running = pool.step(noop()).info_list
    assert running == [{"t": 2}] * 3
    assert ended.pop("final_obs").tolist() == [0, 0, 2]
    assert ended == {"t": 0, "final_info": {"t": 2}}


def test_resetting_one_environment_leaves_the_others_where_they_were(mode, transport):
    with AsyncVectorEnv(counters(length=9), autoreset_mode=mode, **transport) as envs:
        envs.reset()
        envs.step(noop())
        envs.step(noop())
        obs, _ = envs.reset(options={"reset_mask": np.array([True, False, False, False])})
        assert obs[:, T].tolist() == [0, 2, 2, 2]
        assert envs.step(noop())[0][:, T].tolist() == [1, 3, 3, 3]


def test_without_autoreset_a_finished_environment_is_stepped_on(transport):
    with Pool(counters(length=1), autoreset_mode="Disabled", **transport) as pool:
        pool.reset()
        pool.step(noop())
        assert pool.step(noop()).obs.tolist() == [[index, 0, 2] for index in range(4)]


def test_automatic_resets_get_neither_the_seed_nor_the_options(transport):
    with Pool(counters(2, length=1), autoreset_mode="SameStep", **transport) as pool:
        pool.reset(seed=10, options={"level": 1})
        pool.step(noop(2))
        assert pool.get_attr("seeds") == ([10, None], [11, None])
        assert pool.get_attr("options") == ([{"level": 1}, None],) * 2
