"""What adapters write to Stepwell's log."""

import logging

log = logging.getLogger("stepwell")


def log_close_error(error: BaseException) -> None:
    log.warning("An environment failed to close: %r", error)
