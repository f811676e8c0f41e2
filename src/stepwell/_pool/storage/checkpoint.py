"""Writes and reads the checkpoints of `Pool.save` and `Pool.restore`."""

import time
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import Space

from stepwell._buffers.table import Schema
from stepwell._buffers.tree import Tree
from stepwell._errors import ReplayError, log, name_environments
from stepwell._pool.storage import archive, carried, episodes
from stepwell._pool.storage.plain_data import NotPlainError, typed, whole
from stepwell._pool.worker_group import WorkerGroup
from stepwell._protocol.carried import Carried
from stepwell._protocol.payloads import ByReference
from stepwell._protocol.replies import Description
from stepwell._protocol.settings import Settings, reset_options_setting
from stepwell._protocol.starts import NO_EPISODE
from stepwell._protocol.state import EnvState, Episode, History
from stepwell._util.episode_totals import EpisodeTotals
from stepwell._worker.recovery.replayer import Replayer


def save(file: archive.File, group: WorkerGroup, schema: Schema) -> None:
    """Write every environment's state, and log which episodes are lacking."""
    states, stored = group.states, []
    lacking: dict[int, str] = {}
    for env_id, history in enumerate(states.histories):
        episode = None if env_id in states.need_reset else states.episode(env_id)
        try:
            stored.append(_store(env_id, history, episode, group, schema))
        except NotPlainError as error:
            raise TypeError(f"environment {env_id} can't be saved: {error}") from None
        stored[-1] |= identity_of(group.descriptions[env_id])
        if cause := states.need_reset.get(env_id):
            episode = f"a failure has ended them ({cause})"
        if isinstance(episode, str) and not stored[-1]["cut_short"]:
            lacking[env_id] = episode
    try:
        archive.write(file, "checkpoint", {"pool": outline(group, schema), "envs": stored})
    except NotPlainError as kind:
        raise TypeError(f"the pool can't be saved: an action is {kind}") from None
    if lacking:
        name, reason = archive.name_of(file), lacking[min(lacking)]
        log.warning("%s lacks the episodes of %s: %s.", name, name_environments(lacking), reason)
    group.failures.say_what_is_carried()


def load(file: archive.File, group: WorkerGroup, schema: Schema) -> list[EnvState]:
    """Return each environment's state, after every check that needs no running environment."""
    name, content = archive.name_of(file), archive.read(file, "checkpoint")
    require_outline(name, content, outline(group, schema))
    with archive.blaming(name):
        numbered = list(zip(range(schema.num_envs), content["envs"], strict=True))
        states = [_load(stored, env_id, group, schema) for env_id, stored in numbered]
        # Format 1 says nothing of carried state, and format 2 nothing of a pool with spares.
        problems = [
            carried.mismatch(stored["carried"]["values"], group.carry_log.initial[env_id])
            for env_id, stored in numbered
            if stored.get("carried")
        ]
        problems += [other_identity(it, group.descriptions[env_id]) for env_id, it in numbered]
    for problem in filter(None, problems):
        raise ValueError(f"{name} {problem}")
    return states


def require_outline(name: str, content: Any, ours: dict[str, Any]) -> None:
    """Raise `ValueError` unless stored content is of a pool with these properties."""
    with archive.blaming(name):
        theirs = {key: content["pool"][key] for key in ours}
        differing = [key for key in ours if theirs[key] != ours[key]]
    for key in differing:
        raise ValueError(f"{name} is of a pool with {key} {theirs[key]}, not {ours[key]}")


def identity_of(description: Description) -> dict[str, Any]:
    """Return the id under which an environment is registered, and the arguments of its task.

    A replay can't tell another task where the steps so far would have been the same. Arguments that
    can change in place are not compared, nor paths and addresses, which a new job has anew. An
    empty list stands for those.
    """
    spec = description.spec
    if type(name := getattr(spec, "id", None)) is not str or spec is None:
        return {"id": None, "arguments": None}
    given = {**getattr(spec, "kwargs", {}), "max_episode_steps": description.max_episode_steps}
    given.pop("render_mode", None)
    return {
        "id": name,
        "arguments": {key: it if _is_constant(it) else [] for key, it in given.items()},
    }


def other_identity(stored: Any, description: Description) -> str | None:
    """Return words for a stored id or argument that is not this environment's."""
    own, name = identity_of(description), typed(stored.get("id"), str, None)
    if name and own["id"] and name != own["id"]:
        return f"is of {name}, not {own['id']}"
    theirs, ours = typed(stored.get("arguments"), dict, None), own["arguments"]
    for key in theirs | ours if theirs and ours else ():
        one, other = (f"{key}={it[key]!r}" if key in it else f"no {key}" for it in (theirs, ours))
        values = [it[key] for it in (theirs, ours) if key in it]
        if one != other and list not in map(type, values) and values[:1] != values[1:]:
            return f"is of {name} built with {one}, and this has {other}; build it as before"
    return None


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    if type(value) is str:
        return not any(mark in value for mark in "/\\:")
    return value is None or type(value) in (bool, int, float) or isinstance(value, np.number)


def unrestored_error(name: str, reasons: dict[int, str]) -> ReplayError:
    """Return the error that says which environments could not be restored."""
    first = min(reasons)
    error = ReplayError(
        f"{name_environments(reasons)} of {name} could not be reproduced, and must be reset. "
        f"For environment {first}: {reasons[first]}."
    )
    error.reasons = dict(sorted(reasons.items()))
    return error


def outline(group: WorkerGroup, schema: Schema) -> dict[str, Any]:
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
        "totals": store_totals(env_id, group, schema),
        "recent_settings": len(history.settings.around_mark()[1]),
        "carried": carried.store(history.carried or Carried()),
    }


def _load(stored: Any, env_id: int, group: WorkerGroup, schema: Schema) -> EnvState:
    """Check what `_store` returned for one environment, and turn it into an `EnvState`."""
    wrap, settings = group.backend.wrap, Settings()
    each = episodes.load_settings(stored["settings"], wrap)
    older = len(each) - whole(stored.get("recent_settings", len(each)), len(each))
    for index, setting in enumerate(each):
        settings.add(setting)
        if index < older:
            settings.mark()
    settings.add(reset_options_setting(episodes.load_options(stored["reset_options"], wrap)))
    row = load_totals(stored["totals"], group, schema)
    row["episode"] = np.array(whole(stored["episode_number"]), np.int64)
    state = carried.load(stored.get("carried"), group.carry_log.initial[env_id])
    history = History(episodes.load_seed(stored["root_seed"]), settings, state)
    if (cut_short := typed(stored["cut_short"], dict, None)) and history.root_seed is not None:
        # Writing it to a scratch table raises if it does not fit the space.
        Replayer(schema).buffers.observations.write(0, cut_short["observation"])
        row |= {
            name: np.array(typed(cut_short[name], bool)) for name in ("terminated", "truncated")
        }
        return EnvState(history, True, None, row, [cut_short["observation"]])
    if stored["episode"] is None:
        obstacle = typed(stored["obstacle"], str, None)
        return EnvState(history, obstacle is not None, obstacle, row)
    episode = episodes.load_episode(stored["episode"], wrap)
    if history.root_seed is None or episode.digest is None:
        raise ValueError("an episode lacks its seed or its digest")
    return EnvState(history, True, episode, row)


def store_totals(env_id: int, group: WorkerGroup, schema: Schema) -> dict[str, Any]:
    """Return the return and length of an environment's running episode, if they are recorded."""
    columns = group.states.table.columns
    totals = {name: columns[name][env_id].copy() for name in _names_of_totals(schema)}
    if totals:
        totals["elapsed"] = time.time() - totals.pop("start_time")
    return totals


def load_totals(stored: Any, group: WorkerGroup, schema: Schema) -> dict[str, Any]:
    """Turn the result of `store_totals` into values for a row of the table."""
    columns = group.states.table.columns
    if schema.with_totals:
        stored = {**stored, "start_time": time.time() - stored["elapsed"]}
        whole(int(np.max(stored["length"])))
    return {
        name: np.array(stored[name])
        .astype(columns[name].dtype, casting="same_kind")
        .reshape(columns[name].shape[1:])
        for name in _names_of_totals(schema)
    }


def _names_of_totals(schema: Schema) -> list[str]:
    return list(EpisodeTotals.row_types(())) if schema.with_totals else []
