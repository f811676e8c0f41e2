"""Warns of settings that the caller has written into its modules, and that workers lack.

They are compared and not copied, because a copied `initialised = True` would skip the very set-up
that the worker needs.
"""

import sys
from collections.abc import Iterator
from typing import NamedTuple

from stepwell._backends.context.imports import ModuleReport
from stepwell._backends.context.per_process_names import per_process_names
from stepwell._envs.sharing import module_values
from stepwell._envs.sharing.module_values import ABSENT, MAPPING, OPAQUE, Path, Values
from stepwell._errors import ContextWarning, log, warn_user

_MOST_NAMED = 5


class _Difference(NamedTuple):
    """A setting with one value in the caller (`ours`) and another in the workers (`theirs`)."""

    path: Path
    ours: str
    theirs: str


class SettingsComparison:
    """Compares workers' module reports with the caller's modules, and warns at most once."""

    def __init__(self, can_fork: bool) -> None:
        self._can_fork = can_fork
        self._waiting: dict[str, list[ModuleReport]] = {}
        self._stamps: dict[str, tuple[int, int] | None] = {}
        self._built = self._warned = False

    def add(self, reports: list[ModuleReport]) -> None:
        """Take one worker's reports, and log any module whose file has been edited meanwhile."""
        for report in reports:
            if report.name not in self._stamps:
                self._waiting.setdefault(report.name, []).append(report)
            elif self._stamps[report.name] != report.file_stamp:
                self._stamps[report.name] = report.file_stamp
                message = "The module %s has been edited since the pool was built. A new worker %s"
                log.warning(message, report.name, "runs the new code, and the others the old.")
        if self._built:
            self.compare()

    def compare(self) -> None:
        """Compare what has been reported. From now on, do so as soon as a module is imported."""
        self._built = True
        waiting, self._waiting = self._waiting, {}
        self._stamps |= {name: reports[0].file_stamp for name, reports in waiting.items()}
        if self._warned:
            return
        found = [each for reports in waiting.values() for each in _differences(reports)]
        if found:
            varying = per_process_names(
                [sys.modules[it] for it in self._stamps if it in sys.modules]
            )
            found = [each for each in found if each.path[-1].strip(".[]'") not in varying]
        if found:
            self._warned = True
            warn_user(ContextWarning(self._message(found)))

    def _message(self, found: list[_Difference]) -> str:
        listed = "; ".join(
            f"{''.join(path)} is {ours} here, but {theirs} in the workers"
            for path, ours, theirs in found[:_MOST_NAMED]
        )
        more = f"; and {len(found) - _MOST_NAMED} more differ" if len(found) > _MOST_NAMED else ""
        fork = ', or pass context="fork" for workers to inherit them' * self._can_fork
        return (
            f"{listed}{more}. Workers import your modules afresh, and don't see what was written "
            f"into them since. Pass such values to the factory{fork}."
        )


def _differences(reports: list[ModuleReport]) -> Iterator[_Difference]:
    """Yield the settings in which one of the caller's modules differs from every worker's."""
    if (module := sys.modules.get(reports[0].name)) is None:
        return
    ours, first, present = module_values.read(module), reports[0].first, reports[0].present
    reported: set[Path] = set()
    for path in {**ours, **first}:
        own, theirs = ours.get(path, ABSENT), first.get(path, ABSENT)
        seen = {values.get(path, ABSENT) for it in reports for values in (it.first, it.present)}
        in_every_worker = all(it.first.get(path, ABSENT) == theirs for it in reports)
        if own in seen or not in_every_worker or not _is_setting(path, ours, theirs):
            continue
        if module_values.counts_up(theirs, own) and module_values.counts_up(
            theirs, present.get(path)
        ):
            continue  # A count of instances, of which the caller has built some too.
        if path[:-1] not in reported:
            yield _Difference(path, own, present.get(path, ABSENT))
        reported.add(path)


def _is_setting(path: Path, ours: Values, theirs: str) -> bool:
    """Return whether a value that differs is likely to be one that the user has set."""
    own = ours.get(path, ABSENT)
    if path[-2:] == (".metadata", "['autoreset_mode']"):
        return False  # Gymnasium 1.2's vector envs write that into their first environment's class.
    if own == ABSENT:
        return ours.get(path[:-1]) == MAPPING  # A key that has been removed.
    # Packages that import lazily gain functions and classes as they are used.
    return own != OPAQUE and not (module_values.is_reference(own) and theirs == ABSENT)
