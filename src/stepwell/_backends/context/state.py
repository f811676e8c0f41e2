"""Carries the settings of the caller's interpreter to workers that are not forks."""

import locale
import multiprocessing
import secrets
import socket
import sys
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from stepwell._backends.context import logs, main_names, registry, warning_filters
from stepwell._backends.context.imports import ImportWatch, own_sources
from stepwell._backends.pickling import Pickled

_HASH_SEED = secrets.randbelow(1 << 31) + 1
"""With one seed, a set of strings has one order in the workers of all of a program's pools."""


@dataclass(frozen=True)
class CallerState:
    """The caller's interpreter-wide settings, captured once, when the pool is built.

    It holds nothing that needs an import to load.
    """

    installed: ClassVar["CallerState | None"] = None
    """The state that this process has installed. A forked worker has none."""

    registered: dict[str, Pickled]
    logging: logs.LoggingSetUp
    filters: list[warning_filters.Filter]
    main_names: frozenset[str]
    recursion_limit: int
    socket_timeout: float | None
    locale: str
    start_method: str | None
    numpy_errors: dict[str, Any]
    hash_seed: int
    sources: dict[str, bytes]
    is_compared: bool
    """Whether workers report their modules' values."""

    @classmethod
    def capture(cls, is_compared: bool = False) -> Self:
        return cls(
            registry.export(),
            logs.LoggingSetUp.capture(),
            warning_filters.capture(),
            main_names.capture(),
            sys.getrecursionlimit(),
            socket.getdefaulttimeout(),
            locale.setlocale(locale.LC_ALL),
            multiprocessing.get_start_method(allow_none=True),
            # The other two modes hand errors to a function of the caller's.
            {kind: mode for kind, mode in np.geterr().items() if mode not in ("call", "log")},
            _HASH_SEED,
            own_sources(),
            is_compared,
        )

    def install(self) -> None:
        """Apply these settings to this process, and begin to watch its imports."""
        CallerState.installed = self
        sys.setrecursionlimit(self.recursion_limit)
        socket.setdefaulttimeout(self.socket_timeout)
        with suppress(locale.Error):  # Another machine of a cluster may lack it.
            locale.setlocale(locale.LC_ALL, self.locale)
        multiprocessing.set_start_method(self.start_method, force=True)
        np.seterr(**self.numpy_errors)
        warnings.resetwarnings()
        self._apply_output_settings()
        registry.install(self.registered)
        main_names.install(self.main_names)
        watch = ImportWatch(self._apply_output_settings, self.sources, self.is_compared)
        sys.meta_path.insert(0, watch)

    def _apply_output_settings(self) -> None:
        self.logging.apply()
        warning_filters.apply(self.filters)
