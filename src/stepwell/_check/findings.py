"""Each check, and what to do if it fails."""

import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import stepwell
from stepwell._bench import Workload, one_line
from stepwell._check import probes
from stepwell._check.difference import Difference, differences
from stepwell._check.probes import Record, Solo

Status = Literal["ok", "failed", "note", "unknown"]

CHECKS = ("spaces", "buffers", "seeding", "shared state", "same numbers", "prefetch", "replay")


@dataclass(frozen=True)
class Finding:
    """A `"note"` limits which options are safe; `"failed"` means that a run's data is suspect."""

    check: str
    status: Status
    detail: str
    remedy: str = ""


def examine(workload: Workload, steps: int) -> Iterator[Finding]:
    """Yields a finding for each of `CHECKS`, in that order."""

    def in_fresh_process(probe: Callable[..., Any]) -> Any:
        with stepwell.Pool([workload.make_env], vector_rewards=workload.vector_rewards) as pool:
            return pool.map(partial(probe, workload, steps))[0]

    first: Solo = in_fresh_process(probes.alone)
    yield _spaces(first)
    yield _buffers(first)
    second: Solo = in_fresh_process(probes.alone)
    # Infos that never repeat, such as timings, say nothing about the other checks.
    pairs = zip(first.records, second.records, strict=False)
    volatile = {it.where.partition("]")[0] for pair in pairs for it in differences(*pair)}
    compare = partial(_first_difference, ignored={it for it in volatile if it.startswith("info")})
    seeding = _seeding(compare(first.records, second.records), volatile)
    yield seeding

    repeats = seeding.status != "failed"
    unknown = partial(Finding, status="unknown", detail="can't be told until seeding repeats")
    if first.global_generator:
        yield _shared(f"it draws from the global generator of {first.global_generator}")
    elif not repeats:
        yield unknown("shared state")
    else:
        found = compare(first.records, in_fresh_process(probes.in_company))
        yield _shared(found and found.describe("alone", "beside another instance"))

    with warnings.catch_warnings(action="ignore", category=stepwell.PackingWarning):
        yield _same_numbers(workload, steps, compare, in_fresh_process)
        yield _prefetch(workload, steps, compare) if repeats else unknown("prefetch")
        yield _replay(workload, steps)


def _first_difference(
    one: list[Record], other: list[Record], ignored: set[str]
) -> Difference | None:
    for number, pair in enumerate(zip(one, other, strict=False)):
        for found in differences(*pair):
            if found.where.partition("]")[0] not in ignored:
                return found._replace(where=f"after {number} calls, {found.where}")
    return None


def _spaces(solo: Solo) -> Finding:
    if solo.outside is None:
        return Finding("spaces", "ok", "every observation is in its space")
    remedy = "Correct observation_space, or cast and clip observations. Batches take its dtype."
    return Finding("spaces", "failed", solo.outside, remedy)


def _buffers(solo: Solo) -> Finding:
    if solo.reused is None:
        return Finding("buffers", "ok", "results are not changed by later calls")
    remedy = "Stepwell copies them in time. Copy them in any wrapper or loop that keeps results."
    return Finding("buffers", "note", solo.reused, remedy)


def _seeding(found: Difference | None, volatile: set[str]) -> Finding:
    if found:
        detail = found.describe("in one run", "in another with the same seed and actions")
        remedy = "Call super().reset(seed=seed), and draw only from self.np_random."
        return Finding("seeding", "failed", detail, remedy)
    if volatile:
        names = ", ".join(f"{name}]" for name in sorted(volatile))
        remedy = "That is harmless for timings. The other checks leave these keys out."
        return Finding("seeding", "note", f"a seeded run repeats, apart from {names}", remedy)
    return Finding("seeding", "ok", "a seeded run repeats in another process")


def _shared(evidence: str | None) -> Finding:
    if evidence is None:
        return Finding("shared state", "ok", "a second instance in the process changes nothing")
    remedy = "Keep state on self, not in a class or module; or pass workers=len(env_fns)."
    return Finding("shared state", "failed", evidence, remedy)


def _same_numbers(workload: Workload, steps: int, compare: Any, in_fresh_process: Any) -> Finding:
    other = "with workers=0" if workload.multi_agent else "in SyncVectorEnv"
    remedy = "Mend what failed above. If nothing did, please report this."
    try:
        ours = probes.through_stepwell(workload, steps, workers=2)
    except Exception as error:
        return Finding("same numbers", "failed", f"Stepwell raised {one_line(error)}", remedy)
    try:
        theirs = in_fresh_process(probes.reference)
    except Exception as error:
        return Finding("same numbers", "unknown", f"the reference raised {one_line(error)}")
    for own, record in zip(ours, theirs, strict=True):
        _drop_widened(own["info"], record["info"])
    if found := compare(ours, theirs):
        return Finding("same numbers", "failed", found.describe("in Stepwell", other), remedy)
    return Finding("same numbers", "ok", f"{steps * workload.num_envs:,} steps are as {other}")


def _drop_widened(ours: dict[Any, Any], theirs: dict[Any, Any]) -> None:
    """Gymnasium casts an info column to its first value's type, where Stepwell widens it."""
    for key in ours.keys() & theirs.keys():
        if isinstance(ours[key], dict) and isinstance(theirs[key], dict):
            _drop_widened(ours[key], theirs[key])
        elif getattr(ours[key], "dtype", None) != getattr(theirs[key], "dtype", None):
            del ours[key], theirs[key]


def _prefetch(workload: Workload, steps: int, compare: Any) -> Finding:
    run = partial(probes.through_stepwell, workload, steps, max(steps // 4, 2), seeding="episode")
    try:
        found = compare(run(workers=workload.num_envs), run(prefetch=1))
    except Exception as error:
        return Finding("prefetch", "unknown", f"a run raised {one_line(error)}")
    if found is None:
        return Finding("prefetch", "ok", "safe: spares give the same episodes")
    detail = f"unsafe: {found.describe('without spares', 'with them')}"
    remedy = "Something outlives a reset. Put normalisers and curricula outside the pool."
    return Finding("prefetch", "note", detail, remedy)


def _replay(workload: Workload, steps: int) -> Finding:
    obstacle = _obstacle_to_replay(workload, steps, "index")
    if obstacle is None:
        return Finding("replay", "ok", "safe: a new instance repeats an episode")
    if _obstacle_to_replay(workload, steps, "episode") is None:
        detail = 'safe only with seeding="episode": it has randomness outside np_random'
        return Finding("replay", "note", detail, 'Pass seeding="episode" to replay or save.')
    remedy = 'Use on_failure="restart", or remove what outlives a reset or is not seeded.'
    return Finding("replay", "note", f"unsafe: {obstacle}", remedy)


def _obstacle_to_replay(workload: Workload, steps: int, seeding: Any) -> str | None:
    try:
        with (
            tempfile.TemporaryDirectory() as folder,
            stepwell.Pool(
                workload.env_fns,
                journal=True,
                seeding=seeding,
                vector_rewards=workload.vector_rewards,
            ) as pool,
        ):
            for seed in (probes.SEED, None):  # A first episode has nothing to inherit.
                pool.reset(seed=seed)
                for actions in workload.action_batches[: max(steps // 2, 1)]:
                    pool.step(actions)
            pool.save(Path(folder, "run"))
            pool.restore(Path(folder, "run"))
    except stepwell.ReplayError as error:
        return next(iter(error.reasons.values()))
    except Exception as error:
        return f"a run raised {one_line(error)}"
    return None
