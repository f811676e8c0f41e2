"""Writes the results of `stepwell bench` as a table, a chart or JSON."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TextIO

import gymnasium
from rich import box
from rich.table import Table
from rich.text import Text

import stepwell
from stepwell._backends.process.allowance import usable_cores
from stepwell._backends.process.features import has_fast_link
from stepwell._tools.bench.measure import Report, Result
from stepwell._tools.costs import THREADS_ARE_ENOUGH, Costs
from stepwell._tools.errors import FaultLog
from stepwell._tools.terminal import plain_console

WITH_THREADS = "Stepwell, threads=True"

_WORTH_SAYING = 1.2

_OURS, _PEER, _OTHER_CODE = "#0b6e8a", "#a6adb4", "#e3e6e9"


@dataclass(frozen=True)
class BenchRun:
    """What the user asked for, and what was measured."""

    env: str
    env_kwargs: dict[str, Any]
    num_envs: int
    think_ms: float
    rounds_asked: int
    costs: Costs
    report: Report
    restarts: bool = False
    """Whether the limit and Stepwell replaced environments that failed."""


def to_json(run: BenchRun, log: FaultLog) -> str:
    document = asdict(run)
    document |= document.pop("report")
    for result in (document["limit"], *document["results"]):
        del result["fault"]
    document["failures"] = log.as_json()
    document["cores"] = usable_cores()
    document["link"] = _link()
    document["accelerated"] = stepwell.accelerated
    document["versions"] = {"stepwell": stepwell.__version__, "gymnasium": gymnasium.__version__}
    return json.dumps(document, indent=2)


def print_table(run: BenchRun, file: TextIO) -> None:
    console = plain_console(file)
    report = run.report
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("Contender", overflow="fold")
    for heading in ("Steps/s", "Share", "Spread"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("Notes", overflow="fold")
    for result in (report.limit, *report.results):
        style = "bold" if result is report.results[0] else "" if result.rates else "dim"
        table.add_row(*_cells(result, report), style=style)

    loop = "C" if stepwell.accelerated else "Python"
    machine = f"usable cores: {usable_cores()}, link: {_link()}, loop: {loop}"
    console.print(f"{run.env} x{run.num_envs}, {machine}", style="bold")
    console.print(table)
    for footnote in _footnotes(run):
        console.print(footnote)


def _link() -> str:
    return "fast" if has_fast_link() else "portable"


def _cells(result: Result, report: Report) -> tuple[str, ...]:
    name = f"{result.name} *" if result.different_code else result.name
    if result.rate is None:
        return name, "", "", "", f"{result.status}: {result.note}"
    rate = f"{result.rate.median:,.{0 if result.rate.median >= 100 else 1}f}"
    share = result.share
    if share is None:
        return name, rate, "", "", result.note
    if result is report.limit:
        return name, rate, f"{share.median:.2f}", "", f"bare loops: {report.limit_processes}"
    return name, rate, f"{share.median:.2f}", f"{share.low:.2f}-{share.high:.2f}", result.note


def _footnotes(run: BenchRun) -> Iterator[str]:
    report = run.report
    own = report.results[0]
    yield "Limit: bare loops that share the cores, with nothing to hand over or to wait for."
    if own.share is not None and report.rounds > 1:
        yield (
            f"Share: of the limit, the median of {report.rounds} interleaved rounds. "
            f"Spread: its {own.share.confidence:.0%} confidence interval."
        )
    loop = next((it for it in report.results if it.name.endswith(" sync")), None)
    if own.rate and loop and loop.rate:
        gain = own.rate.median / loop.rate.median
        advice = " Try more environments, rollouts or `stepwell tune`." * (gain < _WORTH_SAYING)
        yield f"Stepwell steps {gain:.1f} times as fast as {loop.name}.{advice}"
    yield str(run.costs)
    if report.limit_processes > usable_cores():
        yield _waiting(run)
    if run.restarts:
        yield (
            'The environment fails, so Stepwell ran with on_failure="restart", and the limit '
            "replaced instances that raised. Their rates pay for that."
        )
    if any(result.different_code for result in report.results):
        yield "* Different code: a rewrite of the environment, whose observations may differ."
    if run.think_ms:
        yield f"Every contender, the limit too, spent {run.think_ms:g} ms thinking per batch."
    if report.rounds < run.rounds_asked:
        yield f"Only {report.rounds} of {run.rounds_asked} rounds fitted; raise --time-limit."
    for warning in own.warnings:
        yield f"Warning from Stepwell's run: {Text.from_ansi(warning).plain}"


def _waiting(run: BenchRun) -> str:
    report, processes = run.report, run.report.limit_processes
    text = (
        f"The environment waits for {1 - run.costs.cpu_share:.0%} of its time, so the limit has "
        f"{processes} processes, not one per core."
    )
    rates = {it.name: it.rate.median for it in report.results if it.rate}
    own, threads = rates.get(report.results[0].name), rates.get(WITH_THREADS, 0.0)
    best, option = rates.get(f"Stepwell, workers={processes}", 0.0), f"workers={processes}"
    if threads >= THREADS_ARE_ENOUGH * best:
        best, option = threads, "threads=True, if its instances can share a process"
    if own and best / own > _WORTH_SAYING:
        text += f" Pass {option}: it gave {best / own:.1f} times the default's rate."
    return text


def draw_chart(run: BenchRun, path: Path) -> None:
    from matplotlib.figure import Figure  # It is optional.

    timed = [(it, it.share, it.rate) for it in run.report.results if it.share and it.rate]
    figure = Figure(figsize=(8, 1.4 + 0.42 * len(timed)), layout="constrained")
    axes = figure.subplots()
    widest = max(1, *[share.high for _, share, _ in timed])
    for row, (result, share, rate) in enumerate(timed):
        ours = result.name.startswith("Stepwell")
        colour = _OURS if ours else _OTHER_CODE if result.different_code else _PEER
        spread = [[share.median - share.low], [share.high - share.median]]
        axes.barh(row, share.median, xerr=spread, color=colour, ecolor="#444", height=0.7)
        label = f"{share.median:.2f}  ({rate.median:,.0f} steps/s)"
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 1}
        axes.text(share.high + widest / 60, row, label, va="center", fontsize=9, bbox=backing)
    names = [it.name + " (different code)" * it.different_code for it, _, _ in timed]
    axes.set_yticks(range(len(timed)), names)
    axes.axvline(1, color="#444", linestyle="--", linewidth=1, zorder=0)
    axes.set(xlim=(0, 1.45 * widest), ylim=(len(timed) - 0.4, -0.6))
    axes.set_xlabel("Share of the limit (dashed: a bare loop on every core)")
    axes.set_title(f"{run.env} x{run.num_envs} on {usable_cores()} cores", parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)
