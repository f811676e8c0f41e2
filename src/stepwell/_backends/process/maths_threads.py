"""Limits maths libraries to one thread in each worker, unless the user has chosen otherwise."""

import os
import sys
from collections.abc import Mapping

import threadpoolctl

_VARIABLES = {
    "openmp": "OMP_NUM_THREADS",
    "openblas": "OPENBLAS_NUM_THREADS",
    "mkl": "MKL_NUM_THREADS",
    "blis": "BLIS_NUM_THREADS",
    "accelerate": "VECLIB_MAXIMUM_THREADS",
    "numexpr": "NUMEXPR_NUM_THREADS",
}
VARIABLES = tuple(_VARIABLES.values())


def defaults(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the thread limits to add to a worker's environment variables.

    There are none if the user has set OpenMP's, which all the libraries heed.
    """
    if "OMP_NUM_THREADS" in variables:
        return {}
    return {name: "1" for name in VARIABLES if name not in variables}


def limit_here() -> None:
    """Apply the default limits to this process, which may have loaded the libraries already."""
    if missing := defaults(os.environ):
        os.environ.update(missing)
        apis = [api for api, name in _VARIABLES.items() if name in missing]
        threadpoolctl.ThreadpoolController().select(internal_api=apis).limit(limits=1)
        if set_torchs := getattr(sys.modules.get("torch"), "set_num_threads", None):
            set_torchs(1)


def prepare_for_threads() -> None:
    """Have torch renew its thread pool now. In a fork, threads that race to do so find none."""
    if hasattr(torch := sys.modules.get("torch"), "set_num_threads"):
        torch.set_num_threads(torch.get_num_threads())  # type: ignore[union-attr]
