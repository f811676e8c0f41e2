"""Options that a trainer takes for granted."""

from collections.abc import Mapping
from typing import Any

from gymnasium.vector import AutoresetMode


def for_trainer(options: Mapping[str, Any], trainer: str, mode: AutoresetMode) -> dict[str, Any]:
    """Trainers keep the arrays they are given, so `copy=False` would corrupt their data."""
    given = options.get("autoreset_mode", mode)
    if given not in (mode, mode.value):
        raise ValueError(f"{trainer} works with autoreset_mode={mode.value!r} only, not {given!r}")
    return {**options, "autoreset_mode": mode, "copy": True}
