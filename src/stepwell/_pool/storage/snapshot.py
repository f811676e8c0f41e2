"""Holds one environment's running episode, so that others can go on from it."""

import io
import secrets
from dataclasses import dataclass, field, replace
from typing import Any

from stepwell._buffers.table import Schema
from stepwell._errors import ReplayError
from stepwell._pool.storage import archive, carried, checkpoint, episodes
from stepwell._pool.storage.plain_data import NotPlainError
from stepwell._pool.worker_group import WorkerGroup
from stepwell._protocol.carried import Borrowed
from stepwell._protocol.state import EnvState, History

NAME = "the snapshot"

_MAY_DIFFER = "num_envs", "seeding"


@dataclass(frozen=True)
class Snapshot:
    """One environment in mid-episode, from `Pool.snapshot`. It can be pickled.

    Attributes:
        steps: The steps that its episode had taken, which loading takes again.
    """

    __module__ = "stepwell"

    steps: int
    _data: bytes = field(repr=False)


def take(env_id: int, group: WorkerGroup, schema: Schema) -> Snapshot:
    """Return a snapshot of an environment that can be stepped."""
    states = group.states
    episode = states.episode(env_id)
    if isinstance(episode, str):
        error = ReplayError(f"environment {env_id} can have no snapshot, as {episode}")
        error.reasons = {env_id: episode}
        raise error
    ended = states.table.buffers.terminated[env_id] or states.table.buffers.truncated[env_id]
    borrowed = Borrowed(states.histories[env_id].values_for(episode), bool(ended))
    file = io.BytesIO()
    try:
        content = {
            "pool": _outline(group, schema),
            "episode": episodes.store_episode(replace(episode, borrowed=borrowed)),
            **checkpoint.identity_of(group.descriptions[env_id]),
            "totals": checkpoint.store_totals(env_id, group, schema),
        }
        archive.write(file, "snapshot", content)
    except NotPlainError as problem:
        raise TypeError(f"environment {env_id} can have no snapshot: {problem}") from None
    group.failures.say_what_is_carried()
    return Snapshot(len(episode.actions), file.getvalue())


def load(
    snapshot: Snapshot,
    env_ids: list[int],
    group: WorkerGroup,
    schema: Schema,
) -> list[EnvState]:
    """Return the state of each of these environments, once it has loaded the snapshot."""
    if not isinstance(snapshot, Snapshot):
        raise TypeError(f"load_snapshot needs what pool.snapshot returns, not {snapshot!r:.80}")
    content = archive.read(archive.in_memory(NAME, snapshot._data), "snapshot")
    checkpoint.require_outline(NAME, content, _outline(group, schema))
    with archive.blaming(NAME):
        episode = episodes.load_episode(content["episode"], group.backend.wrap)
        if episode.borrowed is None or episode.digest is None:
            raise ValueError("its episode lacks its carried values or its digest")
        totals = checkpoint.load_totals(content["totals"], group, schema)
    states = []
    for env_id in env_ids:
        values, initial = episode.borrowed.values, group.carry_log.initial[env_id]
        with archive.blaming(NAME):
            carried.require_fixed_forms(values, initial)
            problem = checkpoint.other_identity(content, group.descriptions[env_id])
        if problem := carried.mismatch(values, initial) or problem:
            raise ValueError(f"{NAME} {problem}")
        root_seed = group.states.histories[env_id].root_seed
        history = History(secrets.randbits(63) if root_seed is None else root_seed)
        states.append(EnvState(history, True, episode, totals))
    return states


def _outline(group: WorkerGroup, schema: Schema) -> dict[str, Any]:
    """Return the properties of a pool that must be the same for a snapshot to load."""
    of_checkpoint = checkpoint.outline(group, schema)
    return {name: value for name, value in of_checkpoint.items() if name not in _MAY_DIFFER}
