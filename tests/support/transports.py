"""The ways to run a pool. A new backend joins every contract test with one entry here."""

import os

ON_RAY = os.environ.get("STEPWELL_TEST_BACKEND") == "ray"
PORTABLE = not hasattr(os, "eventfd")
"""True on macOS and Windows, and under tests/platforms/like_macos."""

TRANSPORTS = [{"workers": 0}, {"workers": 2}, {"workers": 2, "threads": True}]
if ON_RAY or PORTABLE:
    TRANSPORTS = [{"workers": 2, "backend": "ray"} if ON_RAY else {"workers": 2}]


def label(options):
    """A test id that `pytest -k workers:0` can select."""
    return "+".join(f"{name}:{value}" for name, value in options.items())
