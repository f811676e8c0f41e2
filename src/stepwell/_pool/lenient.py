"""Relaxes a pool's checks, for libraries whose vector environments check less than Gymnasium's."""

from gymnasium.error import ClosedEnvironmentError

from stepwell._errors import error_of
from stepwell._pool.partition import EnvIds, EnvSubset
from stepwell._pool.pool import Pool
from stepwell._pool.spaces import agree_on_shapes


class LenientPool(Pool):
    """Accepts what SB3's vector environments accept, for adapters that stand in for such classes.

    It is built and used like a `Pool`, with three differences.

    Environments' spaces may differ in bounds and dtypes, and environment 0's are taken for all. A
    call such as `get_attr` may be made while a step is pending, and runs after that step. Using a
    closed pool raises an error that is also an `OSError`.
    """

    _agree_on_spaces = staticmethod(agree_on_shapes)

    def _select_for_call(self, env_ids: EnvIds) -> EnvSubset:
        self._check_open()
        return self._partition.select(env_ids)

    def _check_open(self) -> None:
        if self.closed:  # A closed pipe, as in SB3, raises `OSError`.
            raise error_of((ClosedEnvironmentError, OSError), "the pool is closed")
