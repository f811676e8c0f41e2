"""Gives adapters Stepwell's logger, and logs their errors of closing."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("stepwell")


def log_close_error(error: BaseException) -> None:
    """Log an error of closing that can't be raised, or that would hide another."""
    log.warning("An environment failed to close: %r", error)


@contextmanager
def not_hiding(error: BaseException | None) -> Iterator[None]:
    """Wrap a close at the end of a `with`. If `error` is being raised, only log any other."""
    try:
        yield
    except Exception as failure:
        if error is None:
            raise
        log_close_error(failure)
