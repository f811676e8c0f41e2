"""Says, when a checkpoint or snapshot is made, what is known to keep it from being restored."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from stepwell._envs.carry import trends, values
from stepwell._errors import log, name_environments
from stepwell._pool.worker_group import WorkerGroup
from stepwell._protocol.carried import carry_remedy
from stepwell._protocol.state import Episode


def report(
    name: str,
    group: WorkerGroup,
    episodes: Mapping[int, Episode | str | None],
) -> None:
    """Log what a checkpoint lacks, every time, and what may keep it from being restored, once.

    `episodes` has each environment's, or why there is none, or `None` where none is expected.
    """
    lacking = {env_id: own for env_id, own in episodes.items() if isinstance(own, str)}
    if lacking:
        reason = next(iter(lacking.values()))
        log.warning("%s lacks the episodes of %s: %s.", name, name_environments(lacking), reason)
    affected = defaultdict(list)
    for env_id, episode in episodes.items():
        if isinstance(episode, Episode):
            for doubt in _doubts(env_id, episode, group):
                affected[doubt].append(env_id)
    for doubt, env_ids in affected.items():
        message = f"{name} may not restore {name_environments(env_ids)} exactly: {doubt}."
        group.carry_log.warn_once(doubt, message)


def _doubts(env_id: int, episode: Episode, group: WorkerGroup) -> Iterator[str]:
    description = group.descriptions[env_id]
    if env_id in group.failures.diverged:
        yield "the last replay after a failure gave other results than the episode had"
    if "EpisodicLifeEnv" in description.wrappers:
        yield "EpisodicLifeEnv lets a game go on through a reset; pass terminal_on_life_loss=False"
    entry_point = str(description.spec and description.spec.entry_point)
    if episode.start.seed is None and entry_point.startswith("ale_py"):
        yield 'the emulator has a random generator of its own; pass seeding="episode"'
    carried, initial = group.states.histories[env_id].carried, group.carry_log.initial[env_id]
    if carried is None or initial is None:
        return
    for label in trends.counters(carried.trends or {}):
        remedy = f"if results depend on it, pass {carry_remedy([label])}"
        yield f"{label} goes on from episode to episode, and is not carried; {remedy}"
    for label, flat in (carried.values or {}).items():
        if not values.fits(flat, (initial.values or {}).get(label)):
            yield f"{label} holds an object where a new instance has none to fill"
