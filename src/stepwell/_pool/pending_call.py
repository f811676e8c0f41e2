"""The results of a call, still to come."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from stepwell._backends.handle import Future

_Result = TypeVar("_Result")


class PendingCall(Generic[_Result]):
    """A call that is running in the workers, as `Pool.send_call` and `send_collect` return it.

    Dropping it abandons its results. The call runs all the same.
    """

    __module__ = "stepwell"

    def __init__(self, finish: Callable[[float | None], _Result]) -> None:
        self._finish = finish

    def result(self, timeout: float | None = None) -> _Result:
        """Wait for the call, and return what `call` or `collect` would have.

        Raises:
            TimeoutError: It took over `timeout` seconds. The result can be asked for again.
        """
        return self._finish(timeout)


def results_of(futures: list[Future]) -> tuple[Any, ...]:
    """Return the values that these futures hold, in the order of the call's environments."""
    results: list[Any] = [None] * sum(len(future.part.env_ids) for future in futures)
    for future in futures:
        for position, result in zip(future.part.positions, future.result, strict=True):
            results[position] = result
    return tuple(results)
