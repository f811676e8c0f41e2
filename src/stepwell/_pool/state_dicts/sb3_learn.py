"""Lets SB3's `learn` go on from restored episodes, although it begins with a `reset`."""

from functools import partial
from typing import Any

from stepwell._buffers.copying import copy_value
from stepwell._pool.pool import Pool


def is_resuming(pool: Pool) -> bool:
    """Return, only once, whether a pool was restored and has not been stepped or reset since.

    For a trainer that always begins with a `reset`, an adapter then returns `pool.observe()`.
    """
    return not pool.closed and pool._states.claim_restored()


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
