"""Notes, in a worker, what the user's own modules hold as they are imported and once in use."""

import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any, NamedTuple

from stepwell._backends.context import outbox
from stepwell._envs.sharing import module_values
from stepwell._envs.sharing.module_values import Values


class ModuleReport(NamedTuple):
    """The values in one of the user's modules, as a worker saw them."""

    name: str
    first: Values
    """The values just after its import."""
    present: Values
    """The values at the end of the command that imported it."""
    file_stamp: tuple[int, int] | None


class ImportWatch:
    """An import finder that finds nothing itself, but reports on the user's own modules."""

    def __init__(self, after_import: Callable[[], None]) -> None:
        self._after_import = after_import
        self._unreported: dict[str, tuple[ModuleType, Values]] = {}
        for module in module_values.own_modules():  # "spawn" has run the script's imports.
            self._note(module)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        outbox.due.add(self._report)
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                loader: Any = spec.loader
                if isinstance(loader, SourceFileLoader) and module_values.is_own(spec.origin):
                    vars(loader)["exec_module"] = partial(self._execute, loader)
                return spec
        return None

    def _execute(self, loader: SourceFileLoader, module: ModuleType) -> None:
        """Run a module's code, and note the values that it leaves."""
        del vars(loader)["exec_module"]
        loader.exec_module(module)
        self._note(module)
        self._after_import()

    def _note(self, module: ModuleType) -> None:
        self._unreported[module.__name__] = module, module_values.read(module)
        outbox.due.add(self._report)

    def _report(self) -> None:
        """Send the caller a report of each module that has been imported since the last time."""
        self._after_import()
        unreported, self._unreported = self._unreported, {}
        reports = [
            ModuleReport(name, first, module_values.read(module), _stamp(module))
            for name, (module, first) in unreported.items()
        ]
        if reports:
            outbox.send(("modules", reports))


def _stamp(module: ModuleType) -> tuple[int, int] | None:
    """Return the length and checksum of a module's file, by which an edit is noticed."""
    with suppress(OSError):
        with open(module.__file__ or "", "rb") as file:
            source = file.read()
        return len(source), zlib.crc32(source)
    return None
