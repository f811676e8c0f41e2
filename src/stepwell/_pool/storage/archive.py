"""Writes and reads the container of every stored file: a ZIP of a manifest and raw bytes."""

import io
import json
import os
import secrets
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeAlias, TypeGuard

from stepwell._pool.storage.plain_data import Decoder, Encoder

FilePath: TypeAlias = str | os.PathLike[str]
File: TypeAlias = FilePath | IO[bytes]

VERSION = 3
MAX_BYTES = 1 << 30

_MEMORY_FOR_ANY_FILE, _MEMORY_PER_BYTE = 64 << 20, 200
"""What reading may take. That is enough for any file as it was written, without compression."""

_REPACK = "if you have repacked it, do that without compression"
_MANIFEST, _DATA = "manifest.json", "data.bin"
_KINDS = {
    "checkpoint": "a checkpoint, for pool.restore",
    "failure": "a failure, for stepwell replay",
    "snapshot": "a snapshot, for pool.load_snapshot",
    "wrappers": "the state of vector wrappers, for stepwell.load_state_dict",
}


def name_of(file: File) -> str:
    """Return what to call a file in a message."""
    return str(file if _is_path(file) else getattr(file, "name", "the file"))


def in_memory(name: str, data: bytes = b"") -> io.BytesIO:
    """Return an open file that messages call `name`."""
    file = io.BytesIO(data)
    file.name = name
    return file


def write(target: File, kind: str, content: dict[str, Any]) -> None:
    """Write `content` as an uncompressed file of this kind.

    Whatever goes wrong, a path holds either what it did before or the whole new file.
    """
    encoder = Encoder()
    header = {"format": "stepwell", "version": VERSION, "kind": kind}
    manifest = json.dumps({**header, "content": encoder.encode(content)}, separators=(",", ":"))
    if len(manifest) + len(encoder.data) > MAX_BYTES - 1024:
        raise ValueError(f"{name_of(target)} would pass the limit of {MAX_BYTES:,} bytes")
    if not _is_path(target):
        packed, opened = io.BytesIO(), _binary(target, "write")
        _pack(packed, manifest, encoder.data)
        opened.write(packed.getvalue())
        return
    path = Path(target).expanduser().resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{secrets.token_hex(8)}.unfinished")
    try:
        with unfinished.open("xb") as file:
            _pack(file, manifest, encoder.data)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def read(source: File, kind: str) -> Any:
    """Return the content of a file of this kind.

    Raise `ValueError` if the file can't be used, and `OSError` if it can't be opened.
    """
    path = name_of(source)
    with _opened(source) as file:
        if (size := file.seek(0, os.SEEK_END)) > MAX_BYTES:
            raise ValueError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes")
        allowance = _MEMORY_FOR_ANY_FILE + _MEMORY_PER_BYTE * size

        def spend(nbytes: int) -> None:
            nonlocal allowance
            if (allowance := allowance - nbytes) < 0:
                raise ValueError(f"it would take too much memory for its size; {_REPACK}")

        with blaming(path, "is no Stepwell file, or is cut short or damaged"):
            archive = zipfile.ZipFile(file)
            spend(64 * archive.getinfo(_MANIFEST).file_size)  # JSON's objects, and their copies.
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
            spend(3 * archive.getinfo(_DATA).file_size)
            content = Decoder(_member(archive, _DATA), spend).decode(manifest["content"])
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


def _is_path(file: Any) -> TypeGuard[FilePath]:
    return isinstance(file, str | os.PathLike)


def _binary(file: Any, method: str) -> Any:
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        raise TypeError(f"a path or a file that is open in binary mode is needed, not {file!r:.80}")
    return file


def _opened(source: File) -> IO[bytes]:
    """Open a path, or copy what remains of an open file, which is the caller's to close."""
    if _is_path(source):
        return Path(source).expanduser().open("rb")
    if not (data := _binary(source, "read").read(MAX_BYTES + 1)):
        raise ValueError(f"{name_of(source)} is empty, or is at its end and needs a seek(0)")
    return io.BytesIO(data)


def _pack(file: IO[bytes], manifest: str, data: bytearray) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_MANIFEST, manifest)
        archive.writestr(_DATA, data)


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    """Return the bytes of one member of the ZIP.

    People unpack and repack such files, so the usual compression is accepted. `zipfile` can't
    limit what the others unpack to.
    """
    info = archive.getinfo(name)
    if info.file_size > MAX_BYTES:
        raise ValueError(f"{name} is larger than the limit of {MAX_BYTES:,} bytes")
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{name} has an unusual compression; {_REPACK}")
    with archive.open(info) as member:
        return member.read(info.file_size + 1)
