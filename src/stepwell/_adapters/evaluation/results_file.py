"""Appends each finished episode to a file, as a line of JSON, and reads those of an earlier run."""

import hashlib
import json
import os
import re
from codecs import BOM_UTF8
from contextlib import suppress
from pathlib import Path
from typing import Any

from stepwell._adapters.evaluation.episodes import Episode, Outcome
from stepwell._adapters.evaluation.json_values import from_json, to_json

VERSION = 2

_ADDRESS = re.compile(r" at 0x\w+")
_FIELDS = "return", "discounted_return", "length", "success", "final_info", "error"
"""The names in the file of the fields of an `Outcome`."""
_START = b'{"stepwell": '
_BEFORE_HEAD = re.compile(rb'(?={"stepwell": \d+, "episodes": )')


class ResultsFile:
    """Reads the episodes that a file of results has for one evaluation, and appends new ones.

    Every line says which evaluation it is of, so that any set of whole lines can be resumed. The
    file is opened for each line, so other jobs and editors may use it meanwhile.

    Attributes:
        outcomes: By index, the episodes that the file had when it was read.
    """

    def __init__(
        self, path: str | os.PathLike[str], episodes: list[Episode], discount: float, own_id: str
    ) -> None:
        self._path, self._episodes = Path(path).expanduser().absolute(), episodes
        listed = _fingerprint(episodes)
        self._head = {"stepwell": VERSION, "episodes": listed, "discount": discount, "id": own_id}
        self.outcomes: dict[int, Outcome] = {}
        data = self._path.read_bytes() if self._path.exists() else b""
        lines = data.splitlines(keepends=True)
        self._read(lines)
        if len(self.outcomes) < len(episodes):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            is_unended = bool(data) and not data.endswith((b"\n", b"\r"))
            if is_unended and not _records(lines[-1]):
                os.truncate(self._path, len(data) - len(lines[-1]))
            else:
                self._write("\n" * is_unended)  # Also fails now if no line could be written.

    def append(self, index: int, outcome: Outcome) -> Outcome:
        """Write an episode, and return it as a later run will read it."""
        episode = self._episodes[index]
        fields: dict[str, Any] = {"index": index, "seed": episode.seed, "options": episode.options}
        fields |= dict(zip(_FIELDS, outcome, strict=True))
        line = json.dumps(self._head | to_json(fields), allow_nan=False)
        stored = _outcome_of(json.loads(line, object_hook=from_json))
        self._write(f"{line}\n")
        return stored

    def _write(self, text: str) -> None:
        try:
            with self._path.open("ab") as file:
                file.write(text.encode())
        except OSError as error:
            error.filename = str(self._path)
            error.add_note("Once it can be written, the same call goes on from the episodes in it.")
            raise

    def _read(self, lines: list[bytes]) -> None:
        """Take in this evaluation's episodes, or raise if the file is not this evaluation's."""
        obstacle, is_own = None, False
        for number, line in enumerate(lines, 1):
            try:
                for record in _records(line):
                    if other := self._obstacle(record):
                        obstacle = obstacle or other
                    else:
                        is_own |= "id" in record
                        self.outcomes.setdefault(record["index"], self._checked(record))
            except (ValueError, LookupError, TypeError):
                obstacle, is_own = f"line {number} is no result of stepwell.evaluate", False
                break
        # Two evaluations that began on one file at the same time each resume their own lines.
        if obstacle and not is_own:
            raise ValueError(
                f"{self._path} can't be resumed, and is left as it is: {obstacle}. Give "
                "`results` another path, or remove the file."
            )

    def _obstacle(self, record: dict[str, Any]) -> str | None:
        """Return why a line does not belong to this evaluation, if it does not."""
        if record["stepwell"] > VERSION:
            return "it was written by a later version of Stepwell"
        if record["episodes"] != self._head["episodes"]:
            return "it holds the results of another list of episodes"
        if record["discount"] != self._head["discount"]:
            return f"its results are for discount={record['discount']!r}"
        if record["stepwell"] > 1 and record["id"] != self._head["id"]:
            return (
                "its policy, environment or options are not known to be these (if they are, pass "
                f"results_id={record['id']!r})"
            )
        return None

    def _checked(self, record: dict[str, Any]) -> Outcome:
        index, outcome = record["index"], _outcome_of(record)
        if index < 0 or self._episodes[index].seed != record["seed"] or outcome.length < 0:
            raise ValueError
        return outcome


def _records(line: bytes) -> list[Any]:
    """Return the whole records in a line, or raise a `ValueError` if it has anything foreign.

    A job that is killed leaves half a record, to which another job may add a whole one.
    """
    line = line.strip(b"\0 \t\r\n")  # A file system may leave zeros after a power cut.
    with suppress(ValueError):
        return [json.loads(line, object_hook=from_json)]
    records = []
    for piece in _BEFORE_HEAD.split(line.removeprefix(BOM_UTF8)):
        try:
            records.append(json.loads(piece, object_hook=from_json))
        except ValueError:
            if not _START.startswith(piece[: len(_START)].rstrip(b"\0")):
                raise
    return records


def _fingerprint(episodes: list[Episode]) -> str:
    """Return a digest that is the same for the same episodes, in any run of a program."""
    seen: set[int] = set()

    def describe(value: Any) -> Any:
        if (members := getattr(value, "__dict__", None)) and id(value) not in seen:
            seen.add(id(value))
            described = [type(value).__name__, to_json(dict(members), describe)]
            seen.remove(id(value))
            return described
        return _ADDRESS.sub("", repr(value))

    listed = to_json([[each.seed, each.options] for each in episodes], describe)
    return hashlib.sha256(json.dumps(listed, sort_keys=True).encode()).hexdigest()[:16]


def _outcome_of(record: dict[str, Any]) -> Outcome:
    return Outcome(*[record[name] for name in _FIELDS])
