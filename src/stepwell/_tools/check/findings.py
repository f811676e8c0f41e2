"""Runs each check of `stepwell check`, and says what it found and what to do about it."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

import stepwell
from stepwell._errors import log
from stepwell._protocol.deadlines import Stage
from stepwell._tools.check import probes
from stepwell._tools.check.difference import Difference, differences
from stepwell._tools.check.probes import Call, Record
from stepwell._tools.errors import Fault, fault_of, one_line
from stepwell._tools.loop_worker import run_in_process, watched
from stepwell._tools.subject import Subject
from stepwell._tools.workload import Workload

T = TypeVar("T")

_TRIES = 3

Outcome = Literal["ok", "failed", "note", "unknown"]

CHECKS = ("spaces", "buffers", "seeding", "shared state", "same numbers", "prefetch", "replay")


@dataclass(frozen=True)
class Run(Generic[T]):
    """The results of a run's calls, up to the `fault` that ended it early, if one did."""

    items: list[T]
    fault: Fault | None

    @property
    def stepped(self) -> bool:
        """Whether there is more to compare than the first reset."""
        return len(self.items) > 1


def in_fresh_process(
    subject: Subject, steps: int, probe: Callable[[Workload, int], Iterator[T]]
) -> Run[T]:
    """Run a probe in a new process, under the subject's timeouts."""

    def start() -> Iterator[T]:
        workload = subject.workload.wrapped(watched)
        return run_in_process(partial(probe, workload, steps), subject.timeouts.deadlines)

    return _collect(subject, start)


def in_stepwell(
    subject: Subject, steps: int, reset_every: int | None = None, **options: Any
) -> Run[Record]:
    """Run the subject in a pool with these options, under its timeouts."""

    def start() -> Iterator[Record]:
        deadlines = subject.timeouts.pool_options(options.get("workers", "auto"))
        return probes.through_stepwell(subject.workload, steps, reset_every, **options | deadlines)

    return _collect(subject, start)


def _collect(subject: Subject, start: Callable[[], Iterator[T]]) -> Run[T]:
    """Make a run and keep its items, trying again if it fails before its first step."""
    for _ in range(_TRIES):
        items: list[T] = []
        try:
            for item in start():
                items.append(item)
        except Exception as error:
            fault = fault_of(error)
            subject.note(fault)
            run = Run(items, None if fault.stage is Stage.CLOSE else fault)
        else:
            run = Run(items, None)
        if run.stepped:
            break
    return run


@dataclass(frozen=True)
class Finding:
    """The outcome of one check.

    A `"note"` limits which options are safe; `"failed"` means that a run's data is suspect.
    """

    check: str
    status: Outcome
    detail: str
    remedy: str = ""


def examine(subject: Subject, steps: int) -> Iterator[Finding]:
    """Yield a finding for each of `CHECKS`, in that order, and one more if a run failed."""
    first = in_fresh_process(subject, steps, probes.alone)
    yield _as_far_as(_spaces(first.items), first)
    yield _as_far_as(_buffers(first.items), first)
    second = in_fresh_process(subject, steps, probes.alone)
    records, again = ([call.record for call in run.items] for run in (first, second))
    # Infos that never repeat, such as timings, say nothing about the other checks.
    pairs = zip(records, again, strict=False)
    volatile = {it.where.partition("]")[0] for pair in pairs for it in differences(*pair)}
    compare = partial(_first_difference, ignored={it for it in volatile if it.startswith("info")})
    seeding = _as_far_as(_seeding(compare(records, again), volatile), first, second)
    yield seeding

    repeats = seeding.status not in ("failed", "unknown")
    unknown = partial(Finding, status="unknown", detail="can't be told until seeding repeats")
    if generator := _first(call.global_generator for call in first.items):
        remedy = "Draw from self.np_random, which a replay and SyncVectorEnv keep apart too."
        detail = f"it draws from the global generator of {generator}"
        yield Finding("shared state", "failed", detail, remedy)
    elif not repeats:
        yield unknown("shared state")
    else:
        company = in_fresh_process(subject, steps, probes.beside_another)
        found = compare(records, company.items)
        evidence = found and found.describe("alone", "beside another instance")
        yield _as_far_as(_shared(evidence), first, company)

    yield _same_numbers(subject, steps, compare)
    yield _prefetch(subject, steps, compare) if repeats else unknown("prefetch")
    yield _replay(subject, steps)
    if subject.log.faults:
        yield _errors(subject)


def _as_far_as(finding: Finding, *runs: Run[Any]) -> Finding:
    """Return a finding, with a caveat if it is "ok" but a failure ended one of its runs early."""
    failed = [run for run in runs if run.fault]
    if finding.status != "ok" or not failed:
        return finding
    shortest = min(failed, key=lambda run: len(run.items))
    if shortest.fault and not shortest.stepped:
        return Finding(finding.check, "unknown", f"a run failed: {shortest.fault.summary}")
    detail = f"{finding.detail} (a run failed after {len(shortest.items):,} calls)"
    return replace(finding, detail=detail)


def _errors(subject: Subject) -> Finding:
    detail = "\n".join(f"it {fault.kind}: {fault.summary}" for fault in subject.log.faults)
    remedy = "Mend it."
    if subject.flaky:
        remedy = 'Mend it, or pass on_failure="restart" to train through it.'
    if any(fault.kind == "hung" for fault in subject.log.faults):
        remedy += " If the call is only slow, raise the timeout."
    return Finding("errors", "failed", detail, remedy)


def _first(remarks: Iterable[str | None]) -> str | None:
    return next(filter(None, remarks), None)


def _first_difference(
    one: list[Record], other: list[Record], ignored: set[str]
) -> Difference | None:
    for number, pair in enumerate(zip(one, other, strict=False)):
        for found in differences(*pair):
            if found.where.partition("]")[0] not in ignored:
                return found._replace(where=f"after {number} calls, {found.where}")
    return None


def _spaces(calls: list[Call]) -> Finding:
    if (outside := _first(call.outside for call in calls)) is None:
        return Finding("spaces", "ok", "every observation is in its space")
    remedy = "Correct observation_space, or cast and clip observations. Batches take its dtype."
    return Finding("spaces", "failed", outside, remedy)


def _buffers(calls: list[Call]) -> Finding:
    if (reused := _first(call.reused for call in calls)) is None:
        return Finding("buffers", "ok", "results are not changed by later calls")
    remedy = "Stepwell copies them in time. Copy them in any wrapper or loop that keeps results."
    return Finding("buffers", "note", reused, remedy)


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


def _same_numbers(subject: Subject, steps: int, compare: Any) -> Finding:
    other = "with workers=0" if subject.workload.multi_agent else "in SyncVectorEnv"
    remedy = "Mend what failed above. If nothing did, please report this."
    theirs = in_fresh_process(subject, steps, probes.reference)
    sound = not subject.flaky
    ours = in_stepwell(subject, steps, workers=2)
    if sound and ours.fault and not ours.stepped:
        return Finding("same numbers", "failed", f"Stepwell raised {ours.fault.summary}", remedy)
    for own, record in zip(ours.items, theirs.items, strict=False):
        _drop_widened(own["info"], record["info"])
    if found := compare(ours.items, theirs.items):
        return Finding("same numbers", "failed", found.describe("in Stepwell", other), remedy)
    count = (min(len(ours.items), len(theirs.items)) - 1) * subject.workload.num_envs
    return _as_far_as(
        Finding("same numbers", "ok", f"{count:,} steps are as {other}"), ours, theirs
    )


def _drop_widened(ours: dict[Any, Any], theirs: dict[Any, Any]) -> None:
    """Remove from both infos the columns whose dtypes differ.

    Gymnasium casts a column to its first value's type, where Stepwell widens it.
    """
    for key in ours.keys() & theirs.keys():
        if isinstance(ours[key], dict) and isinstance(theirs[key], dict):
            _drop_widened(ours[key], theirs[key])
        elif getattr(ours[key], "dtype", None) != getattr(theirs[key], "dtype", None):
            del ours[key], theirs[key]


def _prefetch(subject: Subject, steps: int, compare: Any) -> Finding:
    run = partial(in_stepwell, subject, steps, max(steps // 4, 2), seeding="episode")
    plain, spared = run(workers=subject.workload.num_envs), run(prefetch=1)
    if (found := compare(plain.items, spared.items)) is None:
        safe = Finding("prefetch", "ok", "safe: it gives the same episodes")
        return _as_far_as(safe, plain, spared)
    detail = f"unsafe: {found.describe('without spares', 'with them')}"
    remedy = "Something outlives a reset. Keep that outside the pool."
    return Finding("prefetch", "note", detail, remedy)


def _replay(subject: Subject, steps: int) -> Finding:
    """Check replay, with shorter runs after a failure, since only a whole run can be replayed."""
    for length in dict.fromkeys(max(steps // part, 1) for part in (2, 10, 50, 200)):
        try:
            finding = _replay_once(subject, length)
        except stepwell.ReplayError as error:
            failure = next(iter(error.reasons.values()))
        except Exception as error:
            subject.note(fault := fault_of(error))
            failure = fault.summary
        else:
            shortened = finding.status == "ok" and length < steps // 2
            remark = f" (longer runs than {2 * length} steps failed)" * shortened
            return replace(finding, detail=finding.detail + remark)
    return Finding("replay", "unknown", f"a run failed: {failure}")


def _replay_once(subject: Subject, length: int) -> Finding:
    obstacle = _obstacle_to_replay(subject, length, "index")
    if obstacle is None:
        return Finding("replay", "ok", "safe: a new instance repeats an episode")
    if _obstacle_to_replay(subject, length, "episode") is None:
        detail = 'safe only with seeding="episode": it has randomness outside np_random'
        return Finding("replay", "note", detail, 'Pass seeding="episode" to replay or save.')
    remedy = 'Name what outlives a reset in carry, seed the rest, or use on_failure="restart".'
    return Finding("replay", "note", f"unsafe: {obstacle}", remedy)


def _obstacle_to_replay(subject: Subject, length: int, seeding: Any) -> str | None:
    workload = subject.workload
    with (
        tempfile.TemporaryDirectory() as folder,
        stepwell.Pool(
            workload.env_fns,
            journal=True,
            seeding=seeding,
            vector_rewards=workload.vector_rewards,
            **subject.timeouts.pool_options("auto"),
        ) as pool,
    ):
        for seed in (probes.SEED, None):  # A first episode has nothing to inherit.
            pool.reset(seed=seed)
            for actions in workload.action_batches[:length]:
                pool.step(actions)
        # Saving logs the episodes that it lacks, which the restore below reports better.
        log.addFilter(silent := lambda record: False)
        try:
            pool.save(Path(folder, "run"))
        except (TypeError, ValueError) as error:  # What it is given can't be stored.
            return f"a run raised {one_line(error)}"
        finally:
            log.removeFilter(silent)
        try:
            pool.restore(Path(folder, "run"))
        except stepwell.ReplayError as error:
            reason = next(iter(error.reasons.values()))
            if subject.flaky and " raised " in reason:
                raise
            return reason
    return None
