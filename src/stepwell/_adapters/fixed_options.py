"""What a trainer takes for granted of a pool."""

from collections.abc import Mapping
from typing import Any

from gymnasium.vector import AutoresetMode

from stepwell._pool.pool import Pool


def for_trainer(options: Mapping[str, Any], trainer: str, mode: AutoresetMode) -> dict[str, Any]:
    """Trainers keep the arrays they are given, so `copy=False` would corrupt their data."""
    given = options.get("autoreset_mode", mode)
    if given not in (mode, mode.value):
        raise ValueError(f"{trainer} works with autoreset_mode={mode.value!r} only, not {given!r}")
    return {**options, "autoreset_mode": mode, "copy": True}


def require_kind(pool: Pool, multi_agent: bool, advice: str) -> None:
    if (pool.possible_agents is not None) != multi_agent:
        pool.close()
        kind = "single-agent" if multi_agent else "multi-agent"
        raise TypeError(f"these are {kind} environments; {advice}")
