"""Lets a worker use the names of the caller's script, without running that script again."""

import pickle
import sys
from functools import partial
from typing import Any

from stepwell._backends import pickling
from stepwell._backends.context import outbox


def capture() -> frozenset[str]:
    """Return the names that the caller's script has defined."""
    return frozenset(name for name in vars(sys.modules["__main__"]) if not name.startswith("__"))


def install(names: frozenset[str]) -> None:
    """Make this worker's `__main__` fetch these names from the caller on first use."""
    vars(sys.modules["__main__"])["__getattr__"] = partial(_fetch, names)


def export(name: str) -> bytes:
    """In the caller, pickle the value of a name for a worker that has asked for it."""
    try:
        return pickling.for_worker((getattr(sys.modules["__main__"], name), None))
    except Exception as error:
        return pickle.dumps((None, str(error)))


def _fetch(names: frozenset[str], name: str) -> Any:
    """Ask the caller for the value of one of its script's names, and keep it in `__main__`."""
    # Pickling a reply looks classes up too, and is better off sending them by their id.
    if name not in names or not outbox.is_connected() or outbox.is_between_calls():
        raise AttributeError(f"module '__main__' has no attribute {name!r}")
    value, obstacle = pickle.loads(outbox.ask(("name", name)))
    if obstacle is not None:
        # Not an AttributeError, which `from __main__ import` would replace with its own message.
        raise pickle.PicklingError(
            f"{name!r} of the caller's script can't be sent to a worker: {obstacle}. Create it "
            "inside the factory."
        )
    setattr(sys.modules["__main__"], name, value)
    return value
