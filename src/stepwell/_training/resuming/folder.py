"""The folder of a run, whose checkpoint is replaced whole or not at all. See formats.md."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import filelock

import stepwell

_FORMAT, _VERSION = "stepwell run", 1
_MANIFEST = "manifest.json"


class Folder:
    """Holds the lock on a run's folder, and reads and writes its checkpoint."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()  # The script may change its directory.
        self._latest, self._new, self._old = (
            self.path / f"checkpoint{it}" for it in ("", ".new", ".old")
        )
        self._lock = filelock.FileLock(self.path / "checkpoint.lock", timeout=0)

    def __enter__(self) -> Self:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            message = f"another job is training in {self.path}; give each run a folder of its own"
            raise stepwell.StepwellError(message) from None
        return self

    def __exit__(self, *error: object) -> None:
        self._lock.release()

    def read(self, identity: dict[str, str]) -> Path | None:
        """Return the folder of the checkpoint, if there is one, once all of it has been checked.

        Raises:
            ValueError: It is damaged, is of a later version, or has another identity.
        """
        # A job may have been killed between the two renamings.
        found = next((it for it in (self._latest, self._old) if it.exists()), None)
        if found is None:
            return None
        try:
            manifest = json.loads((found / _MANIFEST).read_bytes())
            if manifest["format"] != _FORMAT:
                raise ValueError("it has another format")
            is_newer = manifest["version"] > _VERSION
            stored = {} if is_newer else {name: manifest["run"][name] for name in identity}
            if not is_newer and (name := _first_changed(found, manifest["files"])):
                raise ValueError(f"{name} is not as it was written")
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            why = f"is damaged, or is no checkpoint ({type(error).__name__}: {error})"
            raise _refusal(found, why) from None
        if is_newer:
            raise _refusal(found, "was written by a later version of Stepwell")
        for name, own in identity.items():
            if stored[name] != own:
                raise _refusal(found, f"has the {name} {stored[name]}, and this model has {own}")
        return found

    def write(self, identity: dict[str, str], steps: int, fill: Callable[[Path], None]) -> None:
        """Have `fill` write files into a new folder, and make that the checkpoint."""
        shutil.rmtree(self._new, ignore_errors=True)
        try:
            self._new.mkdir()
            fill(self._new)
            manifest: dict[str, Any] = {"format": _FORMAT, "version": _VERSION, "steps": steps}
            manifest |= {"run": identity, "files": _digests(self._new)}
            (self._new / _MANIFEST).write_text(json.dumps(manifest, indent=1))
            for path in *self._new.iterdir(), self._new:
                _sync(path)
        except BaseException as error:
            shutil.rmtree(self._new, ignore_errors=True)
            error.add_note(f"No checkpoint was written. Any earlier one in {self.path} is whole.")
            raise
        if self._latest.exists():
            shutil.rmtree(self._old, ignore_errors=True)
            self._latest.rename(self._old)
        self._new.rename(self._latest)
        _sync(self.path)
        shutil.rmtree(self._old, ignore_errors=True)


def _refusal(path: Path, why: str) -> ValueError:
    return ValueError(f"{path} {why}. It is left as it is. To begin anew, name another folder.")


def _digests(folder: Path) -> dict[str, str]:
    return {path.name: _digest(path) for path in sorted(folder.iterdir())}


def _first_changed(folder: Path, digests: dict[str, str]) -> str | None:
    names = {"model.zip", "state.pkl", *digests}
    return next((it for it in sorted(names) if _digest(folder / it) != digests[it]), None)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sync(path: Path) -> None:
    """Wait until a file or a folder's list is on the disk. Windows can't open a folder."""
    if path.is_file() or os.name != "nt":
        descriptor = os.open(path, os.O_RDWR if path.is_file() else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
