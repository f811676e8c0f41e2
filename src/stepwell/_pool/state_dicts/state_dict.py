"""Turns the state of a vector environment and its wrappers into a value, and loads that."""

import base64
from collections.abc import Callable, Mapping
from typing import Any

from gymnasium.vector import VectorWrapper

from stepwell._backends import signals
from stepwell._errors import ReplayError, StateWarning, log, warn_user
from stepwell._pool.pool import Pool
from stepwell._pool.state_dicts import between_episodes
from stepwell._pool.state_dicts.sb3_learn import ResetOfResumed
from stepwell._pool.state_dicts.wrappers import WrapperState
from stepwell._pool.storage import archive
from stepwell._pool.storage.plain_data import typed
from stepwell._util.attributes import own_attribute

_NAME = "the state"


def state_dict(envs: Any, *, episodes: bool = True) -> dict[str, str]:
    """Return the state of a vector env and its wrappers. Saving episodes needs `journal=True`.

    That is what `Pool.save` writes, and the state of the vector wrappers, yours included. It
    holds only strings, so `torch.load(weights_only=True)` and JSON accept it:

        torch.save({"model": model.state_dict(), "envs": stepwell.state_dict(envs)}, path)

    Args:
        envs: A `Pool` or any adapter, under any vector wrappers.
        episodes: If false, it holds only what wrappers keep between episodes, such as normalisers
            and `Monitor`'s rows. That needs no journal. Of another library's vector env in other
            processes, it has only the vector wrappers, unless that is SB3's and between steps.
    """
    wrappers, base, pool = _layers_of(envs)
    files = {"wrappers": archive.in_memory(_NAME)}
    content: dict[str, Any] = {}
    if episodes:
        pool = _with_journal(pool, base, "state_dict")
        files = {"pool": archive.in_memory(_NAME), **files}
        pool.save(files["pool"])
        is_cut = bool(pool.in_flight) or signals.has_cut_into(pool._guard)
        is_cut |= bool(pool._plan and pool._plan.is_in_call)
        content["missed_a_step"] = is_cut and any(it.follows_episodes for it in wrappers)
    else:
        content["envs"] = between_episodes.store(base, pool)
    content["wrappers"] = [[it.name, it.store()] for it in wrappers if it.has_state]
    content["own"] = _own_values(wrappers, pool)
    archive.write(files["wrappers"], "wrappers", content)
    return {part: base64.b64encode(file.getvalue()).decode() for part, file in files.items()}


def load_state_dict(envs: Any, state: Mapping[str, Any]) -> Any:
    """Bring environments and their wrappers to a state from `state_dict`, in place of a reset.

    SB3's `learn` then goes on from there, and does not reset them. If the state was taken in the
    middle of a step, which episode statistics or stacked frames then lack, episodes begin anew.

    Returns:
        The observations to act on next, as `envs` shows them. `None` if a wrapper that is not
        known stands in the way, or if the state has no episodes, after which `reset` is due.

    Raises:
        ValueError: The state is damaged, or is of other environments. Nothing has changed.
        ReplayError: Some environments did not repeat their episodes, and must be reset.
    """
    wrappers, base, pool = _layers_of(envs)
    content = archive.read(_part(state, "wrappers"), "wrappers")
    with archive.blaming(_NAME):
        lacks_episodes = "envs" in content
    if lacks_episodes:
        loads = _prepare(wrappers, content)
        with archive.blaming(_NAME, "does not fit these environments"):
            loads.append(between_episodes.prepare(base, pool, typed(content["envs"], list)))
        _run(loads)
        return None
    pool, of_pool = _with_journal(pool, base, "load_state_dict"), _part(state, "pool")
    loads = _prepare(wrappers, content)
    with archive.blaming(_NAME):
        missed_a_step = typed(content.get("missed_a_step", False), bool)
    try:
        batch = pool.restore(of_pool)
    except ReplayError:
        _run(loads)  # Their statistics are still right for a run that resets and goes on.
        raise
    _run(loads)
    obs = base._go_on_from(batch) if hasattr(type(base), "_go_on_from") else batch.obs
    is_sb3 = hasattr(type(envs), "env_is_wrapped")
    if missed_a_step:
        log.warning("The state was taken in the middle of a step, so its episodes begin anew.")
        pool._states.claim_restored()
        return envs.reset() if is_sb3 else envs.reset()[0]
    for wrapper in wrappers:
        obs = wrapper.show(obs)
    if obs is None:  # A reset would clear the wrappers, so it must begin new episodes too.
        pool._states.claim_restored()
    elif wrappers and is_sb3:
        envs.reset = ResetOfResumed(envs, base, obs)
    return obs


def _part(state: Mapping[str, Any], name: str) -> Any:
    with archive.blaming(_NAME, "is not what stepwell.state_dict returns, or is damaged"):
        return archive.in_memory(_NAME, base64.b64decode(state[name], validate=True))


def _layers_of(envs: Any) -> tuple[list[WrapperState], Any, Pool | None]:
    """Return the wrappers from the inside out, the vector env within them, and any pool of that."""
    wrappers: list[WrapperState] = []
    layer = envs
    while (pool := _own_pool(layer)) is None:
        inner = own_attribute(layer, "venv") or own_attribute(layer, "env")
        if inner is None:
            break
        wrappers.insert(0, WrapperState(layer))
        layer = inner
    return wrappers, layer, pool


def _with_journal(pool: Pool | None, base: Any, function: str) -> Pool:
    if pool is None:
        raise TypeError(
            f"{function} needs a Stepwell pool or vector environment, under any wrappers, "
            f"and found a {type(base).__module__}.{type(base).__name__}"
        )
    pool._require_journal(function)
    return pool


def _by_title(wrappers: list[WrapperState]) -> dict[tuple[str, int], WrapperState]:
    """Key each wrapper by its name, and by how many of that name are within it."""
    names = [wrapper.name for wrapper in wrappers]
    return {(it.name, names[:index].count(it.name)): it for index, it in enumerate(wrappers)}


def _own_values(wrappers: list[WrapperState], pool: Pool | None) -> dict[Any, Any]:
    """Return what the user's own wrappers keep, and warn once of what is no data."""
    stored: dict[Any, Any] = {}
    for title, wrapper in _by_title(wrappers).items():
        found, lacking = wrapper.own_values()
        stored |= {title: found} if found else {}
        names = ", ".join(f"{wrapper.name}.{name}" for name in lacking)
        if names and (not pool or pool._group.carry_log.is_new(names)):
            message = (
                f"The state leaves out {names}, which is not plain data, an array or an object "
                "of such. If it changes as the run goes on, save it in your checkpoint."
            )
            warn_user(StateWarning(message))
    return stored


def _own_pool(layer: Any) -> Pool | None:
    if isinstance(layer, Pool):
        return layer
    is_wrapper = isinstance(layer, VectorWrapper) or own_attribute(layer, "venv") is not None
    pool = None if is_wrapper else own_attribute(layer, "pool")
    return pool if isinstance(pool, Pool) else None


def _prepare(wrappers: list[WrapperState], content: Any) -> list[Callable[[], None]]:
    """Check the stored wrappers against these, and return the functions that load them."""
    with archive.blaming(_NAME):
        stored = [(str(name), own) for name, own in content["wrappers"]]
    recorders = {name: own for name, own in stored if WrapperState.only_records(name)}
    theirs = [(name, own) for name, own in stored if name not in recorders]
    ours = [it for it in wrappers if it.has_state and not it.only_records(it.name)]
    names = [name for name, _ in theirs], [wrapper.name for wrapper in ours]
    if names[0] != names[1]:
        lists = [", ".join(each) or "none" for each in names]
        raise ValueError(f"{_NAME} is of the vector wrappers {lists[0]}, and these are {lists[1]}")
    pairs = [(wrapper, own) for wrapper, (_, own) in zip(ours, theirs, strict=True)]
    pairs += [(it, recorders[it.name]) for it in wrappers if it.name in recorders]
    with archive.blaming(_NAME, "does not fit these vector wrappers"):
        added, titled = typed(content.get("own", {}), dict), _by_title(wrappers)
        loads = [titled[title].prepare_own(added[title]) for title in added if title in titled]
        return loads + [wrapper.prepare(own) for wrapper, own in pairs]


def _run(loads: list[Callable[[], None]]) -> None:
    for load in loads:
        load()
