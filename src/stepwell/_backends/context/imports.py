"""Has a fresh worker import the user's modules as they were, and report what they then hold."""

import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from stepwell._backends.context import outbox
from stepwell._util.digests import Digester
from stepwell._util.module_values import is_own, namespace_of, own_modules, values_of

_ENV_BASES = [("gymnasium", "Env"), ("pettingzoo", "AECEnv"), ("pettingzoo", "ParallelEnv")]


def own_sources() -> dict[str, bytes]:
    """Return the code of each of the user's modules, by its name."""
    sources = {}
    for module in own_modules():
        with suppress(OSError):
            sources[module.__name__] = Path(module.__file__ or "").read_bytes()
    return sources


def settings_of(names: Iterable[str]) -> dict[str, bytes]:
    """Return a digest of each value in these modules, but for what importing more would add."""
    digest, settings = Digester(), {}
    for namespace in [namespace_of(sys.modules[it]) for it in names if it in sys.modules]:
        is_lazy = "__getattr__" in namespace
        skipped = ModuleType | FunctionType | type if is_lazy else ModuleType
        is_installed = not is_own(namespace.get("__file__"))
        for name, value in values_of(namespace):
            # Constructors write their name or frame rate into their class's `metadata`.
            if not (issubclass(type(value), skipped) or (is_installed and ".metadata[" in name)):
                settings[name] = digest(value)
    return settings


class ImportWatch:
    """An import finder that finds nothing itself, but acts on the user's own modules.

    It runs `sources` in place of files that have been edited since, so that a replacement is built
    as the first worker was. If it `reports`, the caller gets the values of each new module.
    """

    def __init__(
        self, after_import: Callable[[], None], sources: Mapping[str, bytes], reports: bool
    ) -> None:
        self._after_import = after_import
        self._sources = sources
        self._reports = reports
        self._reported = {"__main__"}
        outbox.due.add(self._report)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        outbox.due.add(self._report)
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                loader: Any = spec.loader
                if isinstance(loader, SourceFileLoader) and is_own(spec.origin):
                    vars(loader)["exec_module"] = partial(self._execute, loader)
                return spec
        return None

    def _execute(self, loader: SourceFileLoader, module: ModuleType) -> None:
        del vars(loader)["exec_module"]
        source = self._sources.get(module.__name__)
        if source is None or source == loader.get_data(loader.path):
            loader.exec_module(module)
        else:
            exec(loader.source_to_code(source, loader.path), vars(module))
        self._after_import()

    def _report(self) -> None:
        """Send the values of the user's modules and of environments', once for each module."""
        self._after_import()
        if self._reports:
            names = {it.__name__ for it in own_modules()} | _modules_of_environments()
            for name in sorted(names - self._reported):
                outbox.send(("module", name, settings_of([name])))
            self._reported |= names


def _modules_of_environments() -> set[str]:
    """Return the names of the modules that define an environment or a wrapper, but for ours."""
    kinds = [getattr(sys.modules[it], name) for it, name in _ENV_BASES if it in sys.modules]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return {it.__module__ for it in kinds if not it.__module__.startswith("stepwell.")}
