"""Every check. `nox` runs them all; `nox -s tests -- -k autoreset` passes arguments to pytest."""

import json
import tempfile
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "venv"

ROOT = Path(__file__).parent
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")

# Installed before anything that needs torch, which would otherwise pull in gigabytes of CUDA.
TORCH = "torch==2.13.0"


def groups(*names: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PROJECT, *names)


@nox.session
def lint(session: nox.Session) -> None:
    """Check the style and formatting of all code."""
    session.install(*groups("lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session
def static(session: nox.Session) -> None:
    """Check the types of the source, and that its imports follow the layers."""
    session.install("-e", ".", *groups("static"))
    session.run("mypy")
    session.run("lint-imports")


@nox.session
def tests(session: nox.Session) -> None:
    """Test on the newest Gymnasium, with every real environment and peer."""
    session.install(TORCH)
    session.install("-e", ".", *groups("test", "envs", "peers"))
    session.run("pytest", *session.posargs)


@nox.session
@nox.parametrize("version", ["1.2.0", "1.2.2"], ids=["1.2.0", "1.2.2"])
def older_gymnasium(session: nox.Session, version: str) -> None:
    """Test, without optional packages, on the versions that NLE and RLlib pin."""
    session.install("-e", ".", f"gymnasium=={version}", *groups("test"))
    # These tests expect the peers' rows in the table.
    session.run("pytest", "--ignore=tests/cli/test_bench_command.py", *session.posargs)


@nox.session(reuse_venv=False)
@nox.parametrize("source", ["wheel", "git"], ids=["wheel", "git"])
def packaging(session: nox.Session, source: str) -> None:
    """Install as a user does, and run the benchmark from outside the checkout."""
    with tempfile.TemporaryDirectory() as elsewhere:
        if source == "wheel":
            session.run("pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", elsewhere, ROOT)
            session.install(*map(str, Path(elsewhere).glob("*.whl")))
        else:
            session.install(f"git+{ROOT.as_uri()}")  # The last commit, not the working tree.

        output = Path(elsewhere, "bench.json")
        with session.chdir(elsewhere), output.open("w") as file:
            command = ("stepwell", "bench", "Acrobot-v1", "--rounds=1", "--json")
            session.run(*command, stdout=file, stderr=None)
        statuses = {row["name"]: row["status"] for row in json.loads(output.read_text())["results"]}

    if statuses["Stepwell"] != "ok":
        session.error(f"The installed command did not time Stepwell: {statuses}")
