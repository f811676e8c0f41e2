"""Every check. `nox` runs all that need only Python and pip; `nox -l` lists them.

`nox -s tests -- -k autoreset` passes arguments to pytest.
"""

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


WITH_TORCH = "tests/trainers", "tests/agents", "tests/test_docs.py"
AGAINST_GYMNASIUM = "tests/contract", "tests/adapters"

# Workers are fresh interpreters, and start twice as slowly if they may keep no bytecode.
KEEP_BYTECODE = {"PYTHONDONTWRITEBYTECODE": None}


def groups(*names: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PROJECT, *names)


def install(session: nox.Session, *requirements: str, torch: bool = False) -> None:
    """Most of these packages' modules are never imported, so compiling them would be a waste."""
    if torch:
        session.install("--no-compile", TORCH)
    session.install("--no-compile", *[TORCH] * torch, *requirements)


def pytest(session: nox.Session, *arguments: str, **variables: str) -> None:
    session.run("pytest", "-q", *session.posargs or arguments, env=KEEP_BYTECODE | variables)


@nox.session
def lint(session: nox.Session) -> None:
    """Check the style and formatting of all code."""
    session.install(*groups("lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session
def static(session: nox.Session) -> None:
    """Check the types of the source, and that its imports follow the layers."""
    install(session, "-e", ".[plot,sb3]", *groups("static"), torch=True)
    session.run("mypy")
    session.run("lint-imports")


@nox.session
def tests(session: nox.Session) -> None:
    """Test on the newest Gymnasium, with every real environment and peer."""
    optional = groups("test", "envs", "agents", "peers", "trainers")
    install(session, "-e", ".[plot,sb3,video]", *optional, torch=True)
    install(session, "--no-deps", "rockrl")  # Only its example of an environment is used.
    parallel = "-n", "auto", "--dist", "worksteal"
    # Apart, because a process that has imported torch is slow to fork.
    pytest(session, *parallel, *[f"--ignore={path}" for path in WITH_TORCH])
    if not session.posargs:
        pytest(session, *parallel, *WITH_TORCH)


@nox.session
def minihack(session: nox.Session) -> None:
    """Test on Gymnasium 1.2.0, which MiniHack pins, and with MiniHack itself."""
    install(session, "-e", ".", "gymnasium==1.2.0", "minihack", "minigrid", *groups("test"))
    pytest(session, "-n", "auto", *AGAINST_GYMNASIUM, "tests/waiting/test_minihack.py")


@nox.session
def ray(session: nox.Session) -> None:
    """Test on Gymnasium 1.2.2, which RLlib pins; with RLlib; and on a cluster of two nodes."""
    optional = groups("test", "agents")
    install(session, "-e", ".[rllib]", "gymnasium==1.2.2", *optional, torch=True)
    pytest(
        session,
        "-n",
        "auto",
        "--dist",
        "loadfile",
        "tests/trainers/test_rllib.py",
        "tests/test_docs.py",
        *AGAINST_GYMNASIUM,
        "-k",
        "not workers:2",  # The contract meets workers below, on Ray.
    )
    pytest(session, "tests/on_ray", "tests/contract", STEPWELL_TEST_BACKEND="ray")


@nox.session(default=False)
def morl(session: nox.Session) -> None:
    """Run the MORL-Baselines example. Installing it needs a C compiler and GMP's headers."""
    install(session, "-e", ".", "morl-baselines>=1.3", "setuptools", *groups("test"), torch=True)
    pytest(session, "tests/trainers/test_examples.py", "-k", "morl")


@nox.session(default=False)
def mjlab(session: nox.Session) -> None:
    """Test with mjlab, which is large and holds MuJoCo back."""
    install(session, "-e", ".[sb3]", "mjlab>=1.6", *groups("test"), torch=True)
    pytest(session, "tests/trainers/test_mjlab.py")


@nox.session(reuse_venv=False)
@nox.parametrize("source", ["wheel", "git"], ids=["wheel", "git"])
def packaging(session: nox.Session, source: str) -> None:
    """Install as a user does, and run the benchmark from outside the checkout."""
    with tempfile.TemporaryDirectory() as elsewhere:
        if source == "wheel":
            session.run("pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", elsewhere, ROOT)
            install(session, *map(str, Path(elsewhere).glob("*.whl")))
        else:
            install(session, f"git+{ROOT.as_uri()}")  # The last commit, not the working tree.

        output = Path(elsewhere, "bench.json")
        with session.chdir(elsewhere), output.open("w") as file:
            command = ("stepwell", "bench", "Acrobot-v1", "--rounds=1", "--json")
            session.run(*command, stdout=file, stderr=None, env=KEEP_BYTECODE)
        statuses = {row["name"]: row["status"] for row in json.loads(output.read_text())["results"]}

    if statuses["Stepwell"] != "ok":
        session.error(f"The installed command did not time Stepwell: {statuses}")
