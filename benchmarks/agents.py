"""Multi-agent stepping, beside SuperSuit."""

import claims

from stepwell._bench import Schedule, measure, peers, stepwell_contender
from stepwell._cli.environments import resolve


def spread(args):
    workload = resolve("mpe2.simple_spread_v4:parallel_env").workload(16)
    report = measure(workload, [stepwell_contender(), *peers(workload)], Schedule(args.rounds))
    shares = [
        f"{r.name} {r.share:.2f}" if r.share else f"{r.name}: {r.note}" for r in report.results
    ]
    return (
        f"Shares of the limit of {report.limit.rate.median:,.0f} steps/s on simple_spread x16: "
        f"{'; '.join(shares)}. Target: 0.78."
    )


if __name__ == "__main__":
    claims.run(__doc__, spread, rounds=81)
