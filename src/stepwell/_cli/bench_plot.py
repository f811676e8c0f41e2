"""The results of `stepwell bench` as a chart."""

from pathlib import Path

from matplotlib.figure import Figure

from stepwell._bench import usable_cores
from stepwell._cli.bench_output import BenchRun

OURS, PEER, OTHER_CODE = "#0b6e8a", "#a6adb4", "#e3e6e9"


def plot(run: BenchRun, path: Path) -> None:
    timed = [(it, it.share, it.rate) for it in run.report.results if it.share and it.rate]
    figure = Figure(figsize=(8, 1.4 + 0.42 * len(timed)), layout="constrained")
    axes = figure.subplots()
    widest = max(1, *[share.high for _, share, _ in timed])
    for row, (result, share, rate) in enumerate(timed):
        ours = result.name.startswith("Stepwell")
        colour = OURS if ours else OTHER_CODE if result.different_code else PEER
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
