"""Stepwell's share of the limit on seven workloads, beside its targets and its peers.

Prints Markdown. For a quick look while tuning, pass --no-peers.
"""

import argparse
import sys
from dataclasses import dataclass

from bare_lock_step import BARE_LOCK_STEP
from matplotlib.figure import Figure
from timing import workload_of

import stepwell
from stepwell import usable_cores
from stepwell._tools.bench.measure import Report, Result, Schedule, measure
from stepwell._tools.bench.peers import peers
from stepwell._tools.contenders import stepwell_contender
from stepwell._tools.paired import paired_ratio


@dataclass(frozen=True)
class Row:
    env_id: str
    num_envs: int
    at_least: float
    goal: float
    of_bare: float = 0.92

    def __str__(self) -> str:
        return f"{self.env_id} x{self.num_envs}"


# The floors hold on Zen 4. Elsewhere the floor is a ratio to the bare lock step.
ROWS = {
    "cartpole64": Row("CartPole-v1", 64, at_least=0.76, goal=0.90),
    "cartpole8": Row("CartPole-v1", 8, at_least=0.60, goal=0.80, of_bare=0.85),
    "cheetah": Row("HalfCheetah-v5", 32, at_least=0.76, goal=0.90),
    "pong": Row("ALE/Pong-v5", 16, at_least=0.80, goal=0.95),
    "hopper": Row("mo-hopper-v5", 32, at_least=0.78, goal=0.95),
    "treasure": Row("deep-sea-treasure-v0", 64, at_least=0.62, goal=0.80, of_bare=0.85),
    "minigrid": Row("MiniGrid-DoorKey-8x8-v0", 32, at_least=0.80, goal=0.95),
}


def measure_row(row: Row, schedule: Schedule, *, with_peers: bool) -> Report:
    workload = workload_of(row.env_id, row.num_envs)
    contenders = [stepwell_contender(), BARE_LOCK_STEP, *(peers(workload) if with_peers else [])]
    return measure(workload, contenders, schedule)


def print_cells(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*headings):
    print_cells(*headings)
    print_cells(*["---"] * len(headings))


def print_against_targets(row: Row, report: Report) -> None:
    ours, bare = report.results[:2]
    limit, ratio = f"{report.limit.rate.median:,.0f}", paired_ratio(ours.rates, bare.rates)
    figures = ours.share, row.at_least, row.goal, bare.share, ratio, row.of_bare
    print_cells(row, limit, *[f"{figure:.2f}" for figure in figures])


def peer_heading(result: Result) -> str:
    # The MO-Gymnasium classes stand in for Gymnasium's, so they share its columns.
    name = result.name.removeprefix("MO-").replace("Gymnasium", "Gymnasium or MO")
    return f"{name} (different code)" if result.different_code else name


def print_peers(reports: dict[Row, Report]) -> None:
    shares = {
        row: {
            peer_heading(result): f"{result.share:.2f}" if result.share else result.status
            for result in report.results[2:]
        }
        for row, report in reports.items()
    }
    headings = dict.fromkeys(heading for cells in shares.values() for heading in cells)
    print_header("Workload", *headings)
    for row, cells in shares.items():
        print_cells(row, *(cells.get(heading, "") for heading in headings))
    for row, report in reports.items():
        for result in report.results:
            if result.status != "ok":
                print(f"{row}, {result.name}: {result.note}", file=sys.stderr)


def plot(reports: dict[Row, Report], path: str) -> None:
    """Those that run the user's own code, with the faster of Gymnasium's async set-ups."""
    bars = {
        "Stepwell": ("Stepwell", "#0b6e8a"),
        "Gymnasium sync": (" sync", "#7d868e"),
        "Gymnasium async": (" async", "#b4bbc1"),
        "SB3 SubprocVecEnv": ("SB3", "#e0c9a6"),
    }
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes = figure.subplots()
    for offset, (label, (part, colour)) in enumerate(bars.items()):
        shares = [
            max(
                [it.share.median for it in report.results if part in it.name and it.share],
                default=0,
            )
            for report in reports.values()
        ]
        places = [index + (offset - 1.5) * 0.21 for index in range(len(reports))]
        drawn = axes.bar(places, shares, 0.2, label=label, color=colour)
        axes.bar_label(drawn, [f"{share:.2f}"[1:] for share in shares], fontsize=7)
    names = [f"{row.env_id.rpartition('-v')[0]}\nx{row.num_envs}" for row in reports]
    axes.set_xticks(range(len(reports)), [name.replace("-DoorKey-8x8", "") for name in names])
    axes.set(ylim=(0, 1), ylabel=f"Share of the limit on {usable_cores()} cores")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(ncols=len(bars), loc="outside upper center", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=81)
    parser.add_argument("--turn-seconds", type=float, default=0.1)
    parser.add_argument("--plot", metavar="OUT.png", help="draw the manual's chart")
    parser.add_argument("--no-peers", action="store_true", help="only Stepwell and the limit")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    schedule = Schedule(rounds=args.rounds, turn_seconds=args.turn_seconds)

    print(f"Shares of the limit on {usable_cores()} cores: medians of {args.rounds} rounds.")
    print(f"The loop runs in {'C' if stepwell.accelerated else 'Python'}.\n")
    shares = "Stepwell", "Floor on Zen 4", "Goal", "Bare lock step"
    print_header("Workload", "Limit, steps/s", *shares, "Stepwell over bare", "Floor elsewhere")
    reports = {}
    for row in (ROWS[name] for name in args.rows):
        reports[row] = measure_row(row, schedule, with_peers=not args.no_peers)
        print_against_targets(row, reports[row])
    if not args.no_peers:
        print()
        print_peers(reports)
    if args.plot:
        plot(reports, args.plot)


if __name__ == "__main__":
    main()
