"""Appends each finished episode to a file, as a line of JSON, and reads those of an earlier run."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from stepwell._adapters.evaluation.episodes import Episode, Outcome
from stepwell._adapters.evaluation.json_values import from_json, to_json

VERSION = 1

_ADDRESS = re.compile(r" at 0x\w+")
_FIELDS = "return", "discounted_return", "length", "success", "final_info", "error"
"""The names in the file of the fields of an `Outcome`."""


class ResultsFile:
    """Every line says which evaluation it is of, so that any set of whole lines can be resumed.

    Attributes:
        outcomes: By index, the episodes that the file had when it was opened.
    """

    def __init__(self, path: str | os.PathLike[str], episodes: list[Episode], discount: float):
        self._path, self._episodes = Path(path).expanduser(), episodes
        self._head = {"stepwell": VERSION, "episodes": _fingerprint(episodes), "discount": discount}
        self.outcomes: dict[int, Outcome] = {}
        data = self._path.read_bytes() if self._path.exists() else b""
        whole = self._read(data)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._path.open("ab")
        if whole < len(data):
            self._file.truncate(whole)
        elif data and not data.endswith(b"\n"):
            self._file.write(b"\n")

    def append(self, index: int, outcome: Outcome) -> Outcome:
        """Write an episode, and return it as a later run will read it."""
        episode = self._episodes[index]
        fields: dict[str, Any] = {"index": index, "seed": episode.seed, "options": episode.options}
        fields |= dict(zip(_FIELDS, outcome, strict=True))
        line = json.dumps(self._head | to_json(fields), allow_nan=False)
        self._file.write(f"{line}\n".encode())
        self._file.flush()
        return _outcome_of(json.loads(line, object_hook=from_json))

    def close(self) -> None:
        self._file.close()

    def _read(self, data: bytes) -> int:
        """Take in the episodes in `data`, and return its length without any half-written line."""
        lines = data.split(b"\n")
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line, object_hook=from_json)
                if not (obstacle := self._obstacle(record)):
                    self.outcomes.setdefault(record["index"], _outcome_of(record))
            except (ValueError, LookupError, TypeError):
                if number == len(lines) and self._is_begun_line(line):
                    return len(data) - len(line)
                obstacle = f"line {number} is no result of stepwell.evaluate"
            if obstacle:
                raise ValueError(
                    f"{self._path} can't be resumed, and is left as it is: {obstacle}. Give "
                    "`results` another path, or remove the file."
                )
        return len(data)

    def _obstacle(self, record: dict[str, Any]) -> str | None:
        """Return why a line does not belong to this evaluation, if it does not."""
        if record["stepwell"] != VERSION:
            return "it was written by a later version of Stepwell"
        if record["episodes"] != self._head["episodes"]:
            return "it holds the results of another list of episodes"
        if record["discount"] != self._head["discount"]:
            return f"its results are for discount={record['discount']!r}"
        return None

    def _is_begun_line(self, line: bytes) -> bool:
        """Return whether this evaluation could have been writing `line` when it was killed."""
        start = json.dumps(self._head).encode()[:-1]
        written = line.rstrip(b"\0")  # As a file system may leave after a power cut.
        return written[: len(start)] == start[: len(written)]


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
