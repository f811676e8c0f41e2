"""Sends a worker's log records to the caller's handlers, at the caller's levels."""

import logging
import pickle
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from stepwell._backends.context import outbox

_PLAIN = (str, int, float, bool, type(None))
_inherited: list[logging.Handler] = []
"""In a fork, the caller's handlers, whose files must not be finalised here."""


class _LoggerSetUp(NamedTuple):
    """The configuration of one of the caller's loggers."""

    level: int
    propagate: bool
    disabled: bool
    handler_level: int | None
    """The lowest of its handlers' levels, if it has any."""
    is_plain: bool
    """Whether a worker may create it. A logger of a library's own class is left to the library."""


@dataclass(frozen=True)
class LoggingSetUp:
    """The caller's logging configuration, without its handlers, for a worker to apply."""

    loggers: dict[str, _LoggerSetUp]
    disabled_up_to: int
    captures_warnings: bool

    @classmethod
    def capture(cls) -> Self:
        loggers = {}
        for name, logger in {"": logging.root, **logging.root.manager.loggerDict}.items():
            if isinstance(logger, logging.Logger):
                levels = [it.level for it in logger.handlers if type(it) is not logging.NullHandler]
                if not name or levels or logger.level or logger.disabled or not logger.propagate:
                    loggers[name] = _LoggerSetUp(
                        *(logger.level, logger.propagate, logger.disabled),
                        min(levels, default=None),
                        is_plain=not name or type(logger) is logging.Logger,
                    )
        captures = getattr(warnings.showwarning, "__module__", None) == "logging"
        return cls(loggers, logging.root.manager.disable, captures)

    def apply(self) -> None:
        """Set up this process's loggers. Repeat after imports, which may set levels too."""
        logging.disable(self.disabled_up_to)
        if self.captures_warnings:
            logging.captureWarnings(True)
        existing = logging.root.manager.loggerDict
        for name, own in self.loggers.items():
            if not (own.is_plain or isinstance(existing.get(name), logging.Logger)):
                continue
            logger = logging.getLogger(name)
            if logger.level != own.level:
                logger.setLevel(own.level)
            logger.propagate, logger.disabled = own.propagate, own.disabled
            if own.handler_level is not None and _Forwarder not in map(type, logger.handlers):
                logger.addHandler(_Forwarder(name, own.handler_level))


def forward_instead() -> None:
    """In a fork, replace the copies of the caller's handlers with ones that send it the records."""
    set_up = LoggingSetUp.capture()
    for name in set_up.loggers:
        logger = logging.getLogger(name)
        _inherited.extend(logger.handlers)
        logger.handlers = [it for it in logger.handlers if type(it) is logging.NullHandler]
    set_up.apply()


class _Forwarder(logging.Handler):
    """Stands in for the handlers that the caller has on one logger."""

    def __init__(self, logger_name: str, level: int) -> None:
        super().__init__(level)
        self._logger_name = logger_name

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if outbox.is_connected():
                # A module that adds a handler on import has added one here and one in the caller.
                served = set(map(_identity, logging.getLogger(self._logger_name).handlers))
                outbox.send(("log", self._logger_name, served, _fields(record)))
            elif logging.lastResort and record.levelno >= logging.lastResort.level:
                logging.lastResort.handle(record)
        except Exception:
            self.handleError(record)


def emit(logger_name: str, served: set[tuple[str, str]], fields: dict[str, Any]) -> None:
    """Give a worker's record to the caller's handlers on one logger, except those in `served`."""
    record = logging.makeLogRecord({name: _opened(value) for name, value in fields.items()})
    for handler in logging.getLogger(logger_name).handlers:
        if record.levelno >= handler.level and _identity(handler) not in served:
            handler.handle(record)


def _identity(handler: logging.Handler) -> tuple[str, str]:
    """Return a handler's class and destination, by which it is known in another process."""
    stream_name = getattr(getattr(handler, "stream", None), "name", "")
    return type(handler).__qualname__, str(getattr(handler, "baseFilename", stream_name))


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    """Return a record's attributes in picklable form, with its message and traceback as text."""
    fields = {**vars(record), "msg": record.getMessage(), "args": None, "exc_info": None}
    if record.exc_info and not record.exc_text:
        fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
    return {name: _packed(value) for name, value in fields.items()}


def _packed(value: Any) -> Any:
    """Pickle a record's attribute, with its text in case it can't be pickled or unpickled."""
    if type(value) in _PLAIN:
        return value
    with suppress(Exception):
        return pickle.dumps(value), str(value)
    return str(value)


def _opened(packed: Any) -> Any:
    """Return the value that `_packed` was given, or else its text."""
    if type(packed) is not tuple:
        return packed
    with suppress(Exception):
        return pickle.loads(packed[0])
    return packed[1]
