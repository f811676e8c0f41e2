"""Gives the step that a restart cuts short the keys that a trainer expects of an info.

That row repeats the episode's last observation, and so it repeats its last info too.
"""

from collections import defaultdict
from types import NoneType
from typing import Any, Self

from stepwell import Batch, MultiAgentBatch, Pool
from stepwell.adapting import batch_infos, copy_value

_OF_AN_ENDING = "final_obs", "final_info", "episode", "env_failure"


class LastInfos:
    """Keeps each environment's latest batch, whose infos are read only after a restart."""

    def __init__(self, num_envs: int) -> None:
        self._batches: list[Any] = [None] * num_envs

    @classmethod
    def of(cls, pool: Pool) -> Self | None:
        """Return one for a pool, or `None` if it never restarts an episode."""
        return None if pool.options["on_failure"] == "raise" else cls(pool.num_envs)

    def fill(self, batch: Batch) -> bool:
        """Give each row that a restart cut short its last info. Return whether there were any."""
        rows = batch.per_env if isinstance(batch, MultiAgentBatch) else batch
        lost = []
        if 1 in rows.truncated.tobytes():  # This runs on every step, and `any` is far slower.
            lost = (rows.truncated & ~rows.valid).nonzero()[0].tolist()
        for row in lost:
            env_id, info = int(batch.env_ids[row]), batch.info_list[row]
            if before := self._batches[env_id]:
                last = before.info_list[before.env_ids.tolist().index(env_id)]
                usual = {key: copy_value(last[key]) for key in last if key not in _OF_AN_ENDING}
                info.get("final_info", info).update(usual)
        if len(batch) == len(self._batches):
            self._batches = [batch] * len(batch)
        else:
            for env_id in batch.env_ids.tolist():
                self._batches[env_id] = batch
        return bool(lost)


def columns_of(batch: Batch) -> dict[Any, Any]:
    """Return the info columns of a batch that was filled, but for its final observations."""
    infos = [{key: it[key] for key in it if key != "final_obs"} for it in batch.info_list]
    return batch_infos(infos)


def with_default_none(info: dict[Any, Any]) -> dict[Any, Any]:
    """Return an info that gives `None` for a key it lacks, such as one that only endings have."""
    return defaultdict(NoneType, info)
