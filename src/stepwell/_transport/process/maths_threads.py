"""One thread per worker for maths libraries, unless the user has chosen otherwise."""

import os

_VARIABLES = {
    "openmp": "OMP_NUM_THREADS",
    "openblas": "OPENBLAS_NUM_THREADS",
    "mkl": "MKL_NUM_THREADS",
    "blis": "BLIS_NUM_THREADS",
    "accelerate": "VECLIB_MAXIMUM_THREADS",
    "numexpr": "NUMEXPR_NUM_THREADS",
}
VARIABLES = tuple(_VARIABLES.values())


def defaults() -> dict[str, str]:
    """The variables to add to a worker's environment. The libraries all heed OpenMP's."""
    if "OMP_NUM_THREADS" in os.environ:
        return {}
    return {name: "1" for name in VARIABLES if name not in os.environ}


def limit_here() -> None:
    """For a process that may have loaded the libraries already."""
    if missing := defaults():
        import threadpoolctl

        os.environ.update(missing)
        apis = [api for api, name in _VARIABLES.items() if name in missing]
        threadpoolctl.ThreadpoolController().select(internal_api=apis).limit(limits=1)
