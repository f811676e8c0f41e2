"""Gives adapters Stepwell's logger."""

import logging

log = logging.getLogger("stepwell")


def log_close_error(error: BaseException) -> None:
    """Log an error of closing that can't be raised, or that would hide another."""
    log.warning("An environment failed to close: %r", error)
