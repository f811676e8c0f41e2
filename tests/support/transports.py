"""The ways to run a pool. A new backend joins every contract test with one entry here."""

TRANSPORTS = [
    {"workers": 0},
    {"workers": 2},
]


def label(options):
    """A test id that `pytest -k workers:0` can select."""
    return "+".join(f"{name}:{value}" for name, value in options.items())


def quick(options):
    """The same transport, forked where it can be: an interpreter takes 0.3 s to start."""
    if options["workers"] == 0 or "backend" in options:
        return options
    return {"context": "fork", **options}
