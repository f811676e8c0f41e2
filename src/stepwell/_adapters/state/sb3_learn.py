"""Lets SB3's `learn` go on from restored episodes, although it begins with a `reset`."""

import sys
from functools import partial
from typing import Any

from stepwell._buffers.copying import copy_value
from stepwell._pool.pool import Pool


def is_resuming(pool: Pool) -> bool:
    """Return whether the `reset` that asks is the one of `learn`, on a pool that is as restored.

    A reset that the user calls must still reset, so the caller is looked up in the stack.
    """
    if pool.closed or not pool._states.is_as_restored():
        return False
    frame: Any = sys._getframe(2)
    while frame and frame.f_code.co_name == "reset":
        frame = frame.f_back
    return bool(frame) and frame.f_code.co_name == "_setup_learn"


class ResetOfResumed:
    """Takes the place of the outermost wrapper's `reset`, once.

    The wrappers' own would clear their stacks and returns, and show a normaliser one more batch.
    """

    def __init__(self, outermost: Any, base: Any, obs: Any) -> None:
        self._outermost, self._base, self._obs = outermost, base, obs

    def __call__(self) -> Any:
        outermost = self._outermost
        vars(outermost).pop("reset", None)
        if not is_resuming(self._base.pool):
            return outermost.reset()
        while outermost is not None:  # `load` has asked for a seeded reset.
            outermost._reset_seeds()
            outermost = vars(outermost).get("venv")
        return copy_value(self._obs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Become the wrapper's own method, since `VecNormalize.save` pickles its attributes."""
        return partial, (type(self._outermost).reset, self._outermost)
