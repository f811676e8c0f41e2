"""Gives adapters Stepwell's logger, and logs their errors of closing."""

import logging

log = logging.getLogger("stepwell")


def log_close_error(error: BaseException) -> None:
    """Log an error of closing that can't be raised, or that would hide another."""
    log.warning("An environment failed to close: %r", error)


class NotHiding:
    """Wraps a close at the end of a `with`. While `error` is raised, any other is only logged."""

    def __init__(self, error: BaseException | None) -> None:
        self._error = error

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, failure: BaseException | None, traceback: object) -> bool:
        if self._error is None or not isinstance(failure, Exception):
            return False
        log_close_error(failure)
        return True
