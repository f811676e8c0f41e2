"""The measuring code behind `stepwell bench` and the scripts in `benchmarks/`.

A `Workload` says what to step, and a `Contender` how. `measure` builds each contender in
processes of its own, lets them take turns and relates their rates to the limit, round by round.
"""

from stepwell._backends.process.allowance import usable_cores
from stepwell._bench.contenders import Contender, stepwell_contender
from stepwell._bench.costs import Costs
from stepwell._bench.faults import one_line
from stepwell._bench.paired import Estimate, median, paired_ratio
from stepwell._bench.peers import peers
from stepwell._bench.run import Report, Result, Schedule, measure
from stepwell._bench.workload import Workload

__all__ = [
    "Contender",
    "Costs",
    "Estimate",
    "Report",
    "Result",
    "Schedule",
    "Workload",
    "measure",
    "median",
    "one_line",
    "paired_ratio",
    "peers",
    "stepwell_contender",
    "usable_cores",
]
