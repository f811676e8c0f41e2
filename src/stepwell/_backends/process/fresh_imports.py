"""Finds out what modules hold just after their import, in an interpreter that does nothing else."""

import importlib
from contextlib import closing, suppress
from typing import Any

from stepwell._backends.context.imports import settings_of
from stepwell._backends.process.link import ServerEnd
from stepwell._backends.process.serve import Handler
from stepwell._backends.process.single_worker import FreshWorker
from stepwell._protocol.deadlines import Deadlines
from stepwell._protocol.replies import Reply
from stepwell._protocol.status import Status


def import_afresh(modules: list[str]) -> dict[str, bytes]:
    """Return the digests of these modules' values, as a fresh interpreter has them."""
    with closing(FreshWorker(_Importer(), Deadlines())) as worker:
        settings: dict[str, bytes] = worker.result(worker.submit(modules))
    return settings


class _Importer:
    def open(self, link: ServerEnd, status: Status) -> Handler:
        return _import


def _import(modules: Any) -> Reply:
    for name in modules:
        with suppress(ImportError):  # Then none of its values is excused.
            importlib.import_module(name)
    return Reply(settings_of(modules))
