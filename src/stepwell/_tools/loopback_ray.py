"""Keeps a Ray that `stepwell bench`, a test or a benchmark starts on this machine."""

import atexit
import os
import shutil
import sys
import tempfile
from pathlib import Path

_CONFIG = "ray_bootstrap_config.yaml"
_VARIABLES = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def keep_ray_on_loopback() -> None:
    """Set this process's environment, for good, so that Ray stays on this machine.

    Call it before importing Ray.

    Ray asks cloud metadata addresses about its host, even with usage reports off, unless the home
    directory has a bootstrap file. The second variable makes it listen on 127.0.0.1.
    """
    if os.environ.items() >= _VARIABLES.items() and (Path.home() / _CONFIG).exists():
        return
    if "ray" in sys.modules:
        raise RuntimeError("Ray has been imported, and has already read its settings")
    home = tempfile.mkdtemp(prefix="stepwell-home-")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    Path(home, _CONFIG).write_text("{}")
    os.environ.update(_VARIABLES, HOME=home)
