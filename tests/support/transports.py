"""The ways to run a pool. A new backend joins every contract test with one entry here."""

import os

ON_RAY = os.environ.get("STEPWELL_TEST_BACKEND") == "ray"

TRANSPORTS = [{"workers": 2, "backend": "ray"}] if ON_RAY else [{"workers": 0}, {"workers": 2}]


def label(options):
    """A test id that `pytest -k workers:0` can select."""
    return "+".join(f"{name}:{value}" for name, value in options.items())


def quick(options):
    """The same transport, forked where it can be: an interpreter takes 0.3 s to start."""
    if options["workers"] == 0:
        return options
    return {"context": "fork", **options}
