"""Loads the optional C extension, whose parts each have a twin in Python that specifies them.

| In C                                | Its twin                       |
|-------------------------------------|--------------------------------|
| `step_rows`                         | `_worker/blocks/row_loop.py`          |
| `record_columns`                    | `_buffers/info_records.py`     |
| `read_endings`, `add_final_columns` | `_buffers/finals.py`           |
| `copy_frame`                        | `_buffers/frames.py`           |
| `fold_rows`                         | `_buffers/digest.py`           |
| `Channel`                           | `_backends/process/channel.py` |
| `swap_handlers`                     | `_backends/signals.py`         |
| `Switch`                            | `_worker/envs/generator_memory.py`    |

`Plan`, `serve_steps` and `take_step` have no twins. They take only plain steps, and the general way
that takes all others specifies them: see `_pool/plan.py` and `_worker/plain_steps.py`.
"""

import os
from contextlib import suppress
from importlib import import_module
from typing import Any, TypeVar

_Twin = TypeVar("_Twin")

extension: Any = None
if os.environ.get("STEPWELL_PURE_PYTHON", "0") in ("", "0"):
    with suppress(ImportError):
        extension = import_module("stepwell._native._extension")

accelerated: bool = extension is not None
"""Whether the stepping loop runs in C. The results are the same either way.

It is false where Stepwell was installed without a compiler, or with `STEPWELL_PURE_PYTHON=1` set.
"""


def fastest(twin: _Twin) -> _Twin:
    """Return the extension's function or class of the same name, or else the twin itself."""
    chosen: _Twin = getattr(extension, twin.__name__, twin)  # type: ignore[attr-defined]
    return chosen
