"""The command line of a script that is a list of claims, each measured by one function."""

import argparse

from timing import workload_of

from stepwell import usable_cores
from stepwell._tools.bench.measure import Schedule, measure
from stepwell._tools.contenders import stepwell_contender
from stepwell._tools.paired import paired_ratio


def against_defaults(options, workloads, pairs):
    """For each id and count: the rate with these options over the rate without."""
    contenders, results = [stepwell_contender(), stepwell_contender("Other", **options)], []
    for env_id, count in workloads.items():
        schedule = Schedule(rounds=pairs, turn_seconds=0.05)
        plain, other = measure(workload_of(env_id, count), contenders, schedule).results
        results.append(f"{env_id} x{count} {paired_ratio(other.rates, plain.rates):.3f}")
    return results


def run(description, *claims, rounds=11, **defaults):
    """Each claim takes the parsed arguments and returns its result as a sentence."""
    by_name = {claim.__name__.replace("_", "-"): claim for claim in claims}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--claims", nargs="+", choices=by_name, default=list(by_name))
    for name, value in {"rounds": rounds, **defaults}.items():
        parser.add_argument(f"--{name}", type=type(value), default=value)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    print(f"On {usable_cores()} cores; medians, with 95% confidence intervals.\n")
    for name, claim in by_name.items():
        if name in args.claims:
            print(f"- {name}: {claim(args)}", flush=True)
