"""Python imports this before the script. It installs the hooks, and leaves no other trace."""

import os
import sys


def _begin() -> None:
    import json

    from _stepwell_run import hooks

    given = json.loads(os.environ.pop("STEPWELL_RUN"))
    if given["paths"] is None:
        del os.environ["PYTHONPATH"]
    else:
        os.environ["PYTHONPATH"] = given["paths"]
    sys.path.remove(os.path.dirname(__file__))
    hooks.begin(hooks.Options(**given["options"], reports=True))

    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # The one that this has hidden, if there is any.
    finally:
        sys.modules.setdefault(__name__, this)


_begin()
