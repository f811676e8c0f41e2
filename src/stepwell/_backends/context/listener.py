"""Acts, in the caller, on the notices of its workers."""

import pickle

from stepwell._backends.context import logs, main_names
from stepwell._backends.context.module_settings import SettingsComparison


class CallerListener:
    """Handles workers' notices: log records, module reports, and questions about `__main__`."""

    def __init__(self, can_fork: bool) -> None:
        self.settings = SettingsComparison(can_fork)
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
