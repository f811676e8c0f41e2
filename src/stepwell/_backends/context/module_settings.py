"""Refuses fresh workers that lack a setting which the caller has written into its modules.

Settings are compared and not copied, because a copied `initialised = True` would skip the very
set-up that the worker needs.
"""

import sys
import time
from collections.abc import Callable

from stepwell._backends.context.imports import settings_of
from stepwell._errors import ContextError

_MOST_NAMED = 5

ImportAfresh = Callable[[list[str]], dict[str, bytes]]
"""A function that returns `settings_of` these modules, in an interpreter that does nothing else."""


class SettingsComparison:
    """Compares the values that workers report with the caller's. `obstacle` says why it must.

    Attributes:
        error: The difference that has been found, after which the pool is of no use.
    """

    def __init__(self, obstacle: str | None, import_afresh: ImportAfresh) -> None:
        self.error: ContextError | None = None
        self._obstacle = obstacle
        self._import_afresh = import_afresh
        self._waiting: list[tuple[str, dict[str, bytes]]] = []
        self._compared: set[str] = set()
        self._is_built = False

    def add(self, module: str, theirs: dict[str, bytes]) -> None:
        """Take one worker's values of one module."""
        if module in sys.modules and module not in self._compared:
            self._waiting.append((module, theirs))
            if self._is_built:
                self._compare_waiting()

    def compare(self) -> None:
        """Raise if what has been reported differs. Later reports can set `error`."""
        self._is_built = True
        self._compare_waiting()
        if self.error:
            raise self.error

    def _compare_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        ours = {module: settings_of([module]) for module in dict(waiting)}
        self._compared.update(ours)
        differing = {module: _differing(ours[module], theirs) for module, theirs in waiting}
        modules = [module for module, names in differing.items() if names]
        if not modules:
            return
        # A worker's own set-up changes values too. What counts is whether the caller has.
        imported = self._import_afresh(modules)
        names = set().union(*differing.values())
        names &= _differing({k: v for it in modules for k, v in ours[it].items()}, imported)
        if names:
            time.sleep(1)  # So that a time stamp differs too.
            names -= _differing(imported, self._import_afresh(modules))
        if names:
            self.error = self.error or ContextError(self._message(sorted(names)))

    def _message(self, names: list[str]) -> str:
        more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
        return (
            f"workers would not see what this process has written into "
            f"{', '.join(names[:_MOST_NAMED])}{more}. They import modules afresh, since "
            f"{self._obstacle}. Make such settings inside the factory, or build the pool earlier, "
            'or pass context="fresh" if the difference is harmless.'
        )


def _differing(one: dict[str, bytes], other: dict[str, bytes]) -> set[str]:
    return {name for name, _ in one.items() ^ other.items()}
