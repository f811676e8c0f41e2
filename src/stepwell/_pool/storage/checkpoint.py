"""Writes and reads the checkpoints of `Pool.save` and `Pool.restore`."""

import time
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import Space

from stepwell._buffers.episode_totals import EpisodeTotals
from stepwell._buffers.table import Schema
from stepwell._buffers.tree import Tree
from stepwell._errors import ReplayError, log, name_environments
from stepwell._pool.storage import archive, episodes
from stepwell._pool.storage.plain_data import NotPlainError
from stepwell._pool.worker_group import WorkerGroup
from stepwell._protocol.payloads import ByReference
from stepwell._protocol.settings import Settings, reset_options_setting
from stepwell._protocol.state import EnvState, Episode, History
from stepwell._recovery.journal import NO_EPISODE
from stepwell._recovery.replayer import Replayer


def save(path: archive.FilePath, group: WorkerGroup, schema: Schema) -> None:
    """Write every environment's state, and log a warning if an episode had to be left out."""
    states, stored = group.states, []
    assert states.journals is not None
    for env_id, history in enumerate(states.histories):
        episode = None if env_id in states.need_reset else states.journals.episode(env_id)
        try:
            stored.append(_store(env_id, history, episode, group, schema))
        except NotPlainError as error:
            raise TypeError(f"environment {env_id} can't be saved: {error}") from None
    try:
        archive.write(path, "checkpoint", {"pool": _outline(group, schema), "envs": stored})
    except NotPlainError as kind:
        raise TypeError(f"the pool can't be saved: an action is {kind}") from None
    if lacking := [env_id for env_id, own in enumerate(stored) if own["obstacle"]]:
        reason = stored[lacking[0]]["obstacle"]
        log.warning("%s lacks the episodes of %s: %s.", path, name_environments(lacking), reason)


def load(path: archive.FilePath, group: WorkerGroup, schema: Schema) -> list[EnvState]:
    """Return each environment's state, after every check that needs no running environment."""
    content, ours = archive.read(path, "checkpoint"), _outline(group, schema)
    with archive.blaming(path):
        theirs = {name: content["pool"][name] for name in ours}
        differing = [name for name in ours if theirs[name] != ours[name]]
    for name in differing:
        raise ValueError(f"{path} is of a pool with {name} {theirs[name]}, not {ours[name]}")
    with archive.blaming(path):
        numbered = zip(range(schema.num_envs), content["envs"], strict=True)
        return [_load(stored, group, schema) for _, stored in numbered]


def unrestored_error(path: archive.FilePath, reasons: dict[int, str]) -> ReplayError:
    """Return the error that says which environments of a checkpoint could not be restored."""
    first = min(reasons)
    error = ReplayError(
        f"{name_environments(reasons)} of {path} could not be reproduced, and must be reset. "
        f"For environment {first}: {reasons[first]}."
    )
    error.reasons = dict(sorted(reasons.items()))
    return error


def _outline(group: WorkerGroup, schema: Schema) -> dict[str, Any]:
    """Return the properties of a pool that must be the same for a saved run to go on."""
    config = group.config
    return {
        "num_envs": schema.num_envs,
        "autoreset_mode": config.autoreset_mode.value,
        "seeding": "episode" if config.seeds_by_episode else "index",
        "record_episodes": config.record_episodes,
        "discount": config.discount if config.record_episodes else None,
        "observations": _leaves(schema.observation_space),
        "actions": _leaves(schema.action_space),
        "rewards": schema.reward_space and _leaves(schema.reward_space),
    }


def _leaves(space: Space[Any]) -> list[str]:
    """Describe the path, dtype and shape of each leaf of a space."""
    return [
        leaf.label("") + ("any" if leaf.shape is None else f"{leaf.space.dtype}{list(leaf.shape)}")
        for leaf in Tree(space).leaves
    ]


def _store(
    env_id: int, history: History, episode: Episode | str | None, group: WorkerGroup, schema: Schema
) -> dict[str, Any]:
    """Return one environment's state as plain data.

    `episode` is its running episode, or the reason why the journal has none, or `None` if the
    environment must be reset anyway.
    """
    columns = group.states.table.columns
    totals = {name: columns[name][env_id].copy() for name in _names_of_totals(schema)}
    if totals:
        totals["elapsed"] = time.time() - totals.pop("start_time")
    cut_short = None
    if episode == NO_EPISODE:
        with suppress(NotPlainError):
            last = group.states.table.buffers.observations.read_one(env_id)
            flags = {name: bool(columns[name][env_id]) for name in ("terminated", "truncated")}
            cut_short = {"observation": episodes.store_value(ByReference(last), "it"), **flags}
            episode = None
    return {
        "cut_short": cut_short,
        "root_seed": history.root_seed,
        "episode_number": int(columns["episode"][env_id]),
        "settings": episodes.store_settings(history.settings),
        "reset_options": episodes.store_value(history.settings.reset_options, "reset_options"),
        "episode": episodes.store_episode(episode) if isinstance(episode, Episode) else None,
        "obstacle": episode if isinstance(episode, str) else None,
        "totals": totals,
    }


def _load(stored: Any, group: WorkerGroup, schema: Schema) -> EnvState:
    """Check what `_store` returned for one environment, and turn it into an `EnvState`."""
    wrap, settings, columns = group.backend.wrap, Settings(), group.states.table.columns
    for setting in stored["settings"]:
        settings.add(episodes.load_setting(setting, wrap))
    settings.add(reset_options_setting(episodes.load_options(stored["reset_options"], wrap)))
    values = {"episode": episodes.whole(stored["episode_number"]), **stored["totals"]}
    if schema.with_totals:
        values["start_time"] = time.time() - values["elapsed"]
    row = {
        name: np.array(values[name], columns[name].dtype).reshape(columns[name].shape[1:])
        for name in ["episode", *_names_of_totals(schema)]
    }
    history = History(episodes.whole(stored["root_seed"]), settings)
    if (cut_short := stored["cut_short"]) and history.root_seed is not None:
        Replayer(schema).buffers.observations.write(0, cut_short["observation"])  # Does it fit?
        row |= {name: np.array(bool(cut_short[name])) for name in ("terminated", "truncated")}
        return EnvState(history, True, None, row, [cut_short["observation"]])
    if stored["episode"] is None:
        obstacle = str(stored["obstacle"]) if stored["obstacle"] else None
        return EnvState(history, obstacle is not None, obstacle, row)
    episode = episodes.load_episode(stored["episode"], wrap)
    if history.root_seed is None or episode.digest is None:
        raise ValueError("an episode lacks its seed or its digest")
    return EnvState(history, True, episode, row)


def _names_of_totals(schema: Schema) -> list[str]:
    return list(EpisodeTotals.row_types(())) if schema.with_totals else []
