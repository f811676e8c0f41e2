"""The workers' frame stack, beside a plain concatenation."""

import numpy as np
import pytest

from stepwell._training.on_policy.worker_actor import FrameStack


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("frames", [1, 3])
@pytest.mark.parametrize("shape", [(3, 2), (3, 4, 5, 1), (3, 2, 4, 3)])
@pytest.mark.parametrize("axis", [1, -1])
def test_the_oldest_frame_leaves_and_a_new_episode_clears_the_rest(axis, shape, frames, order):
    *held, newest = np.random.default_rng(0).integers(1, 256, (frames + 1, *shape), np.uint8)
    starts = np.array([False, True, False])
    kept = [frame * ~starts.reshape(-1, *[1] * (len(shape) - 1)) for frame in held[1:]]
    stack = np.concatenate(held, axis).copy(order)

    FrameStack(axis).apply(newest, starts, stack)

    assert np.array_equal(stack, np.concatenate([*kept, newest], axis))
