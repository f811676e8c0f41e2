"""`Pool.save` and `Pool.restore`."""

import time
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import Space

from stepwell._errors import ReplayError, log, name_environments
from stepwell._pool.crew import Crew
from stepwell._pool.storage import archive, episodes
from stepwell._pool.storage.plain_data import NotPlainError
from stepwell._schema.episode_totals import EpisodeTotals
from stepwell._schema.table import Schema
from stepwell._schema.tree import Tree
from stepwell._shard.journal import NO_EPISODE, Episode
from stepwell._shard.messages import Loose
from stepwell._shard.rehearsal import Rehearsal
from stepwell._shard.settings import Settings, reset_options_setting
from stepwell._shard.slot import History, SavedEnv


def save(path: archive.FilePath, crew: Crew, schema: Schema) -> None:
    ledger, stored = crew.ledger, []
    running = ledger.journals.episodes(range(schema.num_envs))
    for env_id, history in enumerate(ledger.histories):
        episode = None if env_id in ledger.need_reset else running[env_id]
        try:
            stored.append(_store(env_id, history, episode, crew, schema))
        except NotPlainError as error:
            raise TypeError(f"environment {env_id} can't be saved: {error}") from None
    try:
        archive.write(path, "checkpoint", {"pool": _outline(crew, schema), "envs": stored})
    except NotPlainError as kind:
        raise TypeError(f"the pool can't be saved: an action is {kind}") from None
    if lacking := [env_id for env_id, own in enumerate(stored) if own["obstacle"]]:
        reason = stored[lacking[0]]["obstacle"]
        log.warning("%s lacks the episodes of %s: %s.", path, name_environments(lacking), reason)


def load(path: archive.FilePath, crew: Crew, schema: Schema) -> list[SavedEnv]:
    """Checks everything that can be checked without running an environment."""
    content, ours = archive.read(path, "checkpoint"), _outline(crew, schema)
    with archive.blaming(path):
        theirs = {name: content["pool"][name] for name in ours}
        differing = [name for name in ours if theirs[name] != ours[name]]
    for name in differing:
        raise ValueError(f"{path} is of a pool with {name} {theirs[name]}, not {ours[name]}")
    with archive.blaming(path):
        numbered = zip(range(schema.num_envs), content["envs"], strict=True)
        return [_load(stored, crew, schema) for _, stored in numbered]


def unrestored_error(path: archive.FilePath, reasons: dict[int, str]) -> ReplayError:
    first = min(reasons)
    error = ReplayError(
        f"{name_environments(reasons)} of {path} could not be reproduced, and must be reset. "
        f"For environment {first}: {reasons[first]}."
    )
    error.reasons = dict(sorted(reasons.items()))
    return error


def _outline(crew: Crew, schema: Schema) -> dict[str, Any]:
    """What must be the same for a run to go on as it would have."""
    rules = crew.rules
    return {
        "num_envs": schema.num_envs,
        "autoreset_mode": rules.autoreset_mode.value,
        "seeding": "episode" if rules.seeds_by_episode else "index",
        "record_episodes": rules.record_episodes,
        "discount": rules.discount if rules.record_episodes else None,
        "observations": _leaves(schema.observation_space),
        "actions": _leaves(schema.action_space),
        "rewards": schema.reward_space and _leaves(schema.reward_space),
    }


def _leaves(space: Space[Any]) -> list[str]:
    return [
        leaf.label("") + ("any" if leaf.shape is None else f"{leaf.space.dtype}{list(leaf.shape)}")
        for leaf in Tree(space).leaves
    ]


def _store(
    env_id: int, history: History, episode: Episode | str | None, crew: Crew, schema: Schema
) -> dict[str, Any]:
    columns = crew.ledger.table.columns
    totals = {name: columns[name][env_id].copy() for name in _names_of_totals(schema)}
    if totals:
        totals["elapsed"] = time.time() - totals.pop("start_time")
    cut_short = None
    if episode == NO_EPISODE:
        with suppress(NotPlainError):
            last = crew.ledger.table.observations.read_one(env_id)
            flags = {name: bool(columns[name][env_id]) for name in ("terminated", "truncated")}
            cut_short = {"observation": episodes.store_value(Loose(last), "it"), **flags}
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


def _load(stored: Any, crew: Crew, schema: Schema) -> SavedEnv:
    wrap, settings, columns = crew.transport.wrap, Settings(), crew.ledger.table.columns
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
        Rehearsal(schema).table.observations.write(0, cut_short["observation"])  # Does it fit?
        row |= {name: np.array(bool(cut_short[name])) for name in ("terminated", "truncated")}
        return SavedEnv(history, None, row, [cut_short["observation"]])
    if stored["episode"] is None:
        return SavedEnv(history, stored["obstacle"] and str(stored["obstacle"]), row, [])
    episode = episodes.load_episode(stored["episode"], wrap)
    if history.root_seed is None or episode.digest is None:
        raise ValueError("an episode lacks its seed or its digest")
    return SavedEnv(history, episode, row, [])


def _names_of_totals(schema: Schema) -> list[str]:
    return list(EpisodeTotals.row_types(())) if schema.with_totals else []
