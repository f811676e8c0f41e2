"""Shows an evaluation's progress on a terminal."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from stepwell._adapters.evaluation.episodes import Outcome


@contextmanager
def progress(total: int, earlier: Mapping[int, Outcome]) -> Iterator[Callable[[Outcome], None]]:
    """Yield a function to call with each outcome, which moves a bar if stderr is a terminal."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda outcome: None
        return
    from rich.console import Console  # Slow to import, and of no use to the workers.
    from rich.progress import MofNCompleteColumn, Progress

    successes = sum(bool(each.success) for each in earlier.values())
    failures = sum(each.error is not None for each in earlier.values())

    def advance(outcome: Outcome) -> None:
        nonlocal successes, failures
        successes += bool(outcome.success)
        failures += outcome.error is not None
        counts = f", {successes} succeeded" if successes else ""
        counts += f", {failures} failed" if failures else ""
        bar.update(task, advance=1, description=f"Evaluating{counts}")

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Evaluating", total=total, completed=len(earlier))
        yield advance
