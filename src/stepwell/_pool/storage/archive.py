"""Writes and reads the container of every stored file: a ZIP of a manifest and raw bytes."""

import json
import os
import secrets
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from stepwell._pool.storage.plain_data import Decoder, Encoder

FilePath: TypeAlias = str | os.PathLike[str]

VERSION = 1
MAX_BYTES = 1 << 30

_MANIFEST, _DATA = "manifest.json", "data.bin"
_KINDS = {
    "checkpoint": "a checkpoint, for pool.restore",
    "failure": "a failure, for stepwell replay",
}


def write(path: FilePath, kind: str, content: dict[str, Any]) -> None:
    """Write `content` as an uncompressed file of this kind.

    Whatever goes wrong, `path` holds either what it did before or the whole new file.
    """
    path, encoder = Path(path).expanduser().resolve(), Encoder()
    header = {"format": "stepwell", "version": VERSION, "kind": kind}
    manifest = json.dumps({**header, "content": encoder.encode(content)}, separators=(",", ":"))
    if len(manifest) + len(encoder.data) > MAX_BYTES - 1024:
        raise ValueError(f"{path} would pass the limit of {MAX_BYTES:,} bytes")
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{secrets.token_hex(8)}.unfinished")
    try:
        with unfinished.open("xb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(_MANIFEST, manifest)
                archive.writestr(_DATA, encoder.data)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def read(path: FilePath, kind: str) -> Any:
    """Return the content of a file of this kind.

    Raise `ValueError` if the file can't be used, and `OSError` if it can't be opened.
    """
    with Path(path).expanduser().open("rb") as file:
        if os.fstat(file.fileno()).st_size > MAX_BYTES:
            raise ValueError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes")
        with blaming(path, "is no Stepwell file, or is cut short or damaged"):
            archive = zipfile.ZipFile(file)
            manifest = json.loads(_member(archive, _MANIFEST))
            version = int(manifest["version"]) if manifest["format"] == "stepwell" else 0
            if version < 1:
                raise ValueError("the manifest is another program's")
        if version > VERSION:
            raise ValueError(
                f"{path} has format version {version}, and this Stepwell reads up to {VERSION}; "
                "upgrade it"
            )
        with blaming(path):
            found = _KINDS[manifest["kind"]]
            content = Decoder(_member(archive, _DATA)).decode(manifest["content"])
    if manifest["kind"] != kind:
        raise ValueError(f"{path} holds {found}")
    return content


@contextmanager
def blaming(path: FilePath, problem: str = "is damaged") -> Iterator[None]:
    """Turn any error of the enclosed code into a `ValueError` that says the file is at fault."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{path} {problem} ({type(error).__name__}: {error})") from error


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    """Return the bytes of one member of the ZIP.

    People unpack and repack such files, so compression is accepted within the limit on size.
    """
    if archive.getinfo(name).file_size > MAX_BYTES:
        raise ValueError(f"{name} is larger than the limit of {MAX_BYTES:,} bytes")
    return archive.read(name)
