"""Multi-agent stepping, beside SuperSuit."""

import claims
from bare_lock_step import BARE_LOCK_STEP

from stepwell._bench import Schedule, measure, paired_ratio, peers, stepwell_contender
from stepwell._cli.environments import resolve


def spread(args):
    workload = resolve("mpe2.simple_spread_v4:parallel_env").workload(16)
    contenders = [stepwell_contender(), BARE_LOCK_STEP, *peers(workload)]
    report = measure(workload, contenders, Schedule(args.rounds))
    over_bare = paired_ratio(report.results[0].rates, report.results[1].rates)
    shares = [
        f"{r.name} {r.share:.2f}" if r.share else f"{r.name}: {r.note}" for r in report.results
    ]
    return (
        f"Shares of the limit of {report.limit.rate.median:,.0f} steps/s on simple_spread x16: "
        f"{'; '.join(shares)}. Stepwell over bare: {over_bare:.2f}. "
        "Floor: a share of 0.78 on Zen 4, and elsewhere 0.92 of bare. Goal: 0.95."
    )


if __name__ == "__main__":
    claims.run(__doc__, spread, rounds=81)
