"""Records a timeline of a short run, in the Trace Event format that Perfetto opens.

The environments are wrapped to note their own calls, so the engine pays nothing for tracing.
"""

import bisect
import itertools
import json
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from stepwell._tools.contenders import build_stepwell
from stepwell._tools.loop_worker import run_in_process, watched
from stepwell._tools.timeouts import Timeouts
from stepwell._tools.workload import Workload

_MOST_STEPS, _MOST_SECONDS, _LEAST_BATCHES = 20_000, 2.0, 3


class _Span(NamedTuple):
    """One bar of the timeline, with its times from `perf_counter`."""

    name: str
    start: float
    end: float


def trace_safely(
    workload: Workload, think_seconds: float, timeouts: Timeouts, **options: Any
) -> dict[str, Any]:
    """Run `trace`, giving a pool without workers a process in which it can crash or hang."""
    if options["workers"] != 0:
        return trace(workload, think_seconds, **options)
    workload = workload.wrapped(watched)
    (timeline,) = run_in_process(
        lambda: [trace(workload, think_seconds, **options)], timeouts.deadlines
    )
    return timeline


def trace(workload: Workload, think_seconds: float, **options: Any) -> dict[str, Any]:
    """Step a workload briefly, and return its timeline."""
    with tempfile.TemporaryDirectory() as folder:
        noting = workload.wrapped(_noting, folder)
        stepper, batches = build_stepwell(noting, **options), list[_Span]()
        try:
            stepper.run(0.05)
            stop = perf_counter() + _MOST_SECONDS
            for actions in itertools.cycle(workload.action_batches):
                decided = perf_counter() + think_seconds
                while (start := perf_counter()) < decided:
                    pass
                stepper.step(actions)
                batches.append(_Span("step of the batch", start, perf_counter()))
                enough = start > stop or len(batches) * workload.num_envs > _MOST_STEPS
                if enough and len(batches) >= _LEAST_BATCHES:
                    break
        finally:
            stepper.close()
        threads: dict[str, list[_Span]] = {}
        for path in sorted(Path(folder).iterdir()):
            spans = [_Span(*each) for each in json.loads(path.read_text())]
            during = [it for it in spans if batches[0].start <= it.start <= batches[-1].end]
            threads.setdefault(path.name.partition(" ")[0], []).extend(during)

    tracks = {"Caller": batches}
    for number, spans in enumerate(threads.values()):
        spans.sort(key=lambda span: span.start)
        if options.get("prefetch"):
            tracks[f"Instance {number}"] = spans
        else:
            tracks[f"Worker {number}"] = [*spans, *_waits(spans, batches)]
    return {"traceEvents": list(_events(tracks, batches[0].start)), "displayTimeUnit": "ms"}


def _noting(make_env: Callable[[], Any], folder: str) -> Any:
    """Build an environment that times its calls, and writes them to `folder` when it closes."""
    env, spans = make_env(), []
    close, thread = env.close, f"{os.getpid()}-{threading.get_ident()}"

    def timed(name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        start = perf_counter()
        result = method(*args, **kwargs)
        spans.append((name, start, perf_counter()))
        return result

    def write_and_close() -> None:
        Path(folder, f"{thread} {id(env)}").write_text(json.dumps(spans))
        close()

    env.step, env.reset = partial(timed, "step", env.step), partial(timed, "reset", env.reset)
    env.close = write_and_close
    return env


def _waits(spans: list[_Span], batches: list[_Span]) -> Iterator[_Span]:
    """Yield the spans in which a worker waits for the slowest one, and then for the caller."""
    starts = [span.start for span in spans]
    for batch, following in itertools.pairwise(batches):
        after = bisect.bisect(starts, batch.end)
        if 0 < after < len(spans):
            yield _Span("waiting for the slowest", spans[after - 1].end, batch.end)
            yield _Span("waiting for the caller", batch.end, max(following.start, starts[after]))


def _events(tracks: dict[str, list[_Span]], origin: float) -> Iterator[dict[str, Any]]:
    for thread, (name, spans) in enumerate(tracks.items(), 1):
        place = {"pid": 1, "tid": thread}
        yield {"ph": "M", "name": "thread_name", "args": {"name": name}, **place}
        for span in sorted(spans, key=lambda span: span.start):
            start, end = (round((at - origin) * 1e9) for at in (span.start, span.end))
            yield {
                "ph": "X",
                "name": span.name,
                "ts": start / 1e3,
                "dur": (end - start) / 1e3,
                **place,
            }
