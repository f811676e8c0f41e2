"""Acts, in the caller, on the notices of its workers."""

import pickle

from stepwell._backends.context import logs, main_names
from stepwell._backends.context.module_settings import SettingsComparison


class CallerListener:
    """Handles workers' notices: log records, module reports, and questions about `__main__`."""

    def __init__(self, obstacle: str | None = None) -> None:
        """`obstacle` says why the workers are not forks, if the user has left that open."""
        self.settings = SettingsComparison(obstacle, _import_afresh)
        self._names: dict[str, bytes] = {}
        """The answers so far, so that a replacement worker gets the same values as the first."""

    def __call__(self, notice: bytes) -> bytes | None:
        """Act on a notice. If it is a question, return that question followed by its answer."""
        kind, *content = pickle.loads(notice)
        if kind == "name":
            (name,) = content
            if name not in self._names:
                self._names[name] = main_names.export(name)
            return notice + self._names[name]
        if kind == "log":
            logs.emit(*content)
        else:
            self.settings.add(*content)
        return None


def _import_afresh(modules: list[str]) -> dict[str, bytes]:
    from stepwell._backends.process.fresh_imports import import_afresh  # It needs a listener.

    return import_afresh(modules)
