"""The interfaces through which a pool runs its workers, wherever those are."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from stepwell._backends.context.listener import CallerListener
from stepwell._backends.wakeup import Wakeup
from stepwell._buffers.table import Schema
from stepwell._protocol.commands import Command
from stepwell._protocol.config import WorkerSpec
from stepwell._protocol.payloads import Payload
from stepwell._protocol.replies import Reply
from stepwell._protocol.status import Activity, Status

Listener = Callable[[bytes], bytes | None]
"""A function that takes a worker's notice, and returns the answer if it is a question."""

CUT_SHORT = Reply(None)
"""The reply to a command that ran in the caller, and that a KeyboardInterrupt ended."""


@dataclass(frozen=True)
class Death:
    """How a worker ended, in the parts from which its error is worded."""

    how: str
    """Completes the sentence "The worker ...", as in "was killed by SIGSEGV"."""
    exitcode: int | None = None
    stack: str = ""
    hint: str = ""
    dump: str = ""
    """All that `faulthandler` wrote, of which `stack` has the environment's frames."""


class RunningWorker(Protocol):
    """A worker as its caller sees it. Commands are numbered from 0, and answered in order.

    `post` may be repeated with the same number, to no further effect.
    """

    window: int
    """How many commands may be unanswered at once."""
    status: Status

    def post(self, number: int, message: Any, /) -> None:
        """Send a command, in the form that `Backend.encode` gave it."""

    def reply(self, number: int, spin: bool, /) -> Any:
        """Return a reply for `Backend.decode`, or `None` if it has not come.

        It is empty if the worker had nothing to say. With `spin`, wait briefly first.
        """

    def partial_replies(self, number: int, /) -> Iterable[Any]:
        """Return the earlier parts of the answer to a command, once it is answered or lost."""

    def pass_notices(self, listener: Listener) -> None:
        """Give `listener` what the worker has logged or asked since the last time."""

    def death(self) -> Death | None:
        """Return how the worker died, or `None` if it is alive."""

    def current_call(self, awaited: int, now: float) -> tuple[Activity | None, float]:
        """Return what the worker is doing about command `awaited`, and for how long at least."""

    def stack(self) -> str:
        """Return the Python frames that the worker is running now."""

    def stop_rollouts(self) -> None:
        """Have the worker end its rollout after the current step, and take no step of another."""

    def interrupt(self) -> None:
        """Get the worker out of its current call, if Python can, so that it can close."""

    def kill(self) -> None:
        """Kill the worker, but keep the replies that it has sent."""

    def terminate(self, grace: float) -> None:
        """End the worker and all that it started, by force after `grace` seconds."""


class Backend(Protocol):
    """Starts a pool's workers somewhere, and carries values and messages to them."""

    listener: CallerListener

    def wrap(self, value: Any) -> Payload:
        """Capture a user's value as it is now."""

    def wrap_factory(self, factory: Any) -> Payload:
        """Capture a factory, or raise an error that says why workers can't be given it."""

    def start(self, index: int, spec: WorkerSpec) -> RunningWorker:
        """Start the worker with this index, or a replacement for it."""

    def split_workers(self, former: Sequence[int]) -> None:
        """Prepare to start more workers, worker `i` in the place where worker `former[i]` ran."""

    def allocate(self, schema: Schema) -> tuple[memoryview, Any]:
        """Return zeroed memory for the table, and the handle by which workers open it."""

    def encode(self, command: Command, /) -> Any:
        """Turn a command into a message. This is where a value that can't be sent raises."""

    def decode(self, reply: Any, /) -> Reply:
        """Turn a message that is not empty into a reply."""

    def flush(self) -> None:
        """Send what `post` has held back, to travel together or in a better order."""

    def wait(
        self, awaited: Iterable[tuple[Any, int]], seconds: float, wakeup: Wakeup | None = None
    ) -> None:
        """Sleep until a worker may have died, or may have the reply with the number beside it.

        Another thread can end the sleep by setting `wakeup`.
        """

    def close(self) -> None:
        """Free all that the backend holds, once its workers have ended."""
