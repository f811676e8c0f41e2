"""`stepwell bench`, whose measuring code the scripts in `benchmarks/` use too.

A `Workload` says what to step, and a `Contender` how. `measure` races the contenders and relates
their rates to the limit, round by round.
"""
