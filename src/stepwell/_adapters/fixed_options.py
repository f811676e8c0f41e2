"""Sets and checks the options of a pool that a trainer depends on."""

from collections.abc import Mapping
from typing import Any

from gymnasium.vector import AutoresetMode

from stepwell import Pool


def for_trainer(options: Mapping[str, Any], trainer: str, mode: AutoresetMode) -> dict[str, Any]:
    """Return pool options with the autoreset mode that a trainer assumes, and with `copy=True`.

    Trainers keep the arrays that they are given, so `copy=False` would corrupt their data. If the
    user chose another mode, a `ValueError` names `trainer`.

        pool = Pool(env_fns, **for_trainer(options, "MyTrainer", AutoresetMode.SAME_STEP))
    """
    given = options.get("autoreset_mode", mode)
    if given not in (mode, mode.value):
        raise ValueError(f"{trainer} works with autoreset_mode={mode.value!r} only, not {given!r}")
    return {**options, "autoreset_mode": mode, "copy": True}


def require_kind(pool: Pool, multi_agent: bool, advice: str) -> None:
    """Check that a pool is multi-agent or single-agent, as an adapter needs it to be.

    If it is of the other kind, close it and raise a `TypeError` that ends with `advice`.

        require_kind(pool, multi_agent=False, advice="use MyMultiAgentAdapter")
    """
    if (pool.possible_agents is not None) != multi_agent:
        pool.close()
        kind = "single-agent" if multi_agent else "multi-agent"
        raise TypeError(f"these are {kind} environments; {advice}")
