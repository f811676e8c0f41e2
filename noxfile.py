# /// script
# dependencies = ["nox>=2025.2.9", "uv>=0.8"]
# ///
"""Every check. `nox` runs the quick ones, `.ci/run` adds the others, and `nox -l` lists them.

`nox -s tests -- -k autoreset` passes arguments to pytest. No test may skip for want of a package:
each session chooses its tests, and a package that they need and it lacks is a failure.
"""

import json
import shutil
import tempfile
from itertools import product
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "uv"

ROOT = Path(__file__).parent
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")

# Installed before anything that needs torch, which would otherwise pull in gigabytes of CUDA.
TORCH = "torch==2.13.0"

EARLIER_SB3 = "2.7.1", "2.8.0"
"""Besides the newest, the releases that `_training/versions.py` calls tested."""

NATIVE = "tests/native"
CORE = "tests/unit", NATIVE, "tests/contract", "tests/faults", "tests/platforms"
PLATFORM_TESTS = "tests/platforms"
TRAINERS, ON_RAY = "tests/integrations/trainers", "tests/integrations/on_ray"
RLLIB, MJLAB = f"{TRAINERS}/test_rllib.py", f"{TRAINERS}/test_mjlab.py"
TRAINING, KERNELS = f"{TRAINERS}/training", f"{NATIVE}/test_training_kernels.py"
DOCS, MINIHACK = "tests/integrations/test_docs.py", "tests/integrations/test_minihack.py"
METAWORLD = "tests/integrations/test_metaworld.py"
FORKS, STREAMS = [f"tests/contract/processes/test_{it}.py" for it in ("forks", "generator_streams")]
ADAPTERS = [
    f"tests/contract/adapters/test_{name}.py"
    for name in (
        *("async_vector_env", "sync_vector_env", "gymnasium_values", "make_vec"),
        *("peers_errors", "subclasses", "vector_wrappers"),
    )
]
"""The comparisons with Gymnasium's classes, which are run again for each of its versions."""
STEPPING = (
    *sorted(f"tests/contract/{path.name}" for path in ROOT.glob("tests/contract/test_*.py")),
    "tests/integrations/test_real_envs.py",
)
"""The contract of stepping, which is run again for each link."""

SB3_TESTS = {"quick": ["run", "callbacks", "save_load", "deterministic", "predict", "sde"]}
SB3_TESTS["whole"] = [
    *SB3_TESTS["quick"],
    *("her", "n_step_replay", "dict_env", "spaces", "custom_policy", "train_eval_mode", "gae"),
    *("identity", "vec_normalize", "tensorboard", "buffers", "cnn", "logger", "distributions"),
    "utils",
]
"""The files of SB3's tests in which a model learns or predicts."""

PARALLEL = "-n", "auto", "--dist", "worksteal"

# Workers are fresh interpreters, and start twice as slowly if they may keep no bytecode.
KEEP_BYTECODE = {"PYTHONDONTWRITEBYTECODE": None}
# With a test on every core, idle maths threads that spin would only slow the other test down.
NO_SPINNING = {"OMP_WAIT_POLICY": "passive", "OPENBLAS_THREAD_TIMEOUT": "4"}
TWIN = {"STEPWELL_PURE_PYTHON": "1"}


def groups(*names: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PROJECT, *names)


def install(session: nox.Session, *requirements: str, torch: bool = False) -> None:
    """Install with uv, but torch with pip, whose configuration may name a build without CUDA."""
    if torch:
        session.install("pip")
        session.run_install("python", "-m", "pip", "install", "-q", "--no-compile", TORCH)
    session.install(*[TORCH] * torch, *requirements)


def pytest(session: nox.Session, *arguments: str, **variables: str) -> None:
    none_chosen = [5] if session.posargs else []
    command = "pytest", "-q", "--no-skips", *arguments, *session.posargs
    session.run(
        *command, env=KEEP_BYTECODE | NO_SPINNING | variables, success_codes=[0, *none_chosen]
    )


def needing(*packages: str) -> str:
    """Return a marker expression for the tests that need one of these packages."""
    return "(" + " or ".join(f"needs(package='{package}')" for package in packages) + ")"


def ignoring(*paths: str) -> list[str]:
    return [f"--ignore={path}" for path in paths]


def like(platform: str) -> dict[str, str]:
    """Return the variables that give the path of another platform, without a compiler."""
    return {"PYTHONPATH": str(ROOT / PLATFORM_TESTS / f"like_{platform}"), **TWIN}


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
def docs(session: nox.Session) -> None:
    """Build the manual into build/site, and allow no warning."""
    install(session, *groups("docs"))
    session.run("mkdocs", "build", "--strict")


@nox.session
def tests(session: nox.Session) -> None:
    """Test the engine and its adapters on the newest Gymnasium, with no optional package."""
    install(session, "-e", ".", *groups("test"))
    pytest(session, *PARALLEL, *CORE, "-m", "not needs")


@nox.session(default=False)
def coverage(session: nox.Session) -> None:
    """Measure the branches that the session `tests` takes, in workers too."""
    install(session, "-e", ".", *groups("test", "coverage"))
    shutil.rmtree(ROOT / "build/coverage", ignore_errors=True)
    tests = "pytest", "-q", "--no-skips", "--timeout=600", *PARALLEL, "-m", "not needs"
    try:
        session.run("coverage", "run", "-m", *tests, *session.posargs or CORE, env=KEEP_BYTECODE)
    finally:
        session.run("coverage", "combine", "-q")
        session.run("coverage", "report")


@nox.session(default=False, tags=["integration"])
def sanitizers(session: nox.Session) -> None:
    """Test the C extension under GCC's sanitizers, and allow no warning from its compiler."""
    flags = "-fsanitize=address,undefined -fno-sanitize-recover=all -fno-wrapv -g -O1"
    flags += " -Wall -Wextra -Werror -DIMITATE_AVX512"
    session.install("--no-cache", ".", env={"CC": "gcc", "CFLAGS": flags})
    install(session, *groups("test"))
    found = session.run("gcc", "-print-file-name=libasan.so", external=True, silent=True)
    # Python leaks at its exit. Crashes that tests cause must reach Stepwell as they are.
    variables = {"ASAN_OPTIONS": "detect_leaks=0:handle_segv=0", "PYTHONMALLOC": "malloc"}
    chosen = "infos", "observations", "rewards", "env_errors", "waking", "plain_steps"
    paths = NATIVE, *[f"tests/contract/test_{name}.py" for name in chosen]
    pytest(
        session, *PARALLEL, *paths, "-m", "not needs", LD_PRELOAD=str(found).strip(), **variables
    )


@nox.session(default=False, tags=["integration"])
def integrations(session: nox.Session) -> None:
    """Test the command line and the manual, and with real environments, peers and trainers."""
    optional = groups("test", "envs", "agents", "peers", "trainers", "process-wide", "text")
    install(session, "-e", ".[plot,sb3,video]", *optional, torch=True)
    install(session, "--no-deps", "rockrl")  # Only its example of an environment is used.
    pytest(session, *PARALLEL, *CORE, "-m", "needs")
    apart = TRAINERS, ON_RAY, DOCS, MINIHACK, METAWORLD
    pytest(session, *PARALLEL, "tests/integrations", *ignoring(*apart))
    # Apart, because a process that has imported torch is slow to fork.
    elsewhere = needing("ray", "morl_baselines", "gym")
    pytest(session, *PARALLEL, TRAINERS, DOCS, *ignoring(RLLIB, MJLAB), "-m", f"not {elsewhere}")
    pytest(session, *PARALLEL, TRAINING, "-k", "gradient or predict or any_run", **TWIN)
    for sb3 in EARLIER_SB3:
        folder = Path(session.create_tmp(), f"sb3-{sb3}").resolve()
        earlier = f"stable-baselines3=={sb3}", f"sb3-contrib=={sb3}", "pandas>=3"
        install(session, "--no-deps", f"--target={folder}", *earlier)
        chosen = "(gradient or any_run or files) and not second_job"
        chosen += " and not mask" * (sb3 == "2.7.1")
        pytest(session, *PARALLEL, TRAINING, "-k", chosen, PYTHONPATH=str(folder))
    # Last, and in a folder of its own, because other libraries change when they find it.
    folder = Path(session.create_tmp(), "old-gym").resolve()
    install(session, "--no-deps", f"--target={folder}", *groups("old-gym"))
    pytest(session, f"{TRAINERS}/test_sb3_peer.py", "-m", needing("gym"), PYTHONPATH=str(folder))


@nox.session(default=False)
@nox.parametrize(
    "part", [nox.param("quick", id="quick", tags=["integration"]), nox.param("whole", id="whole")]
)
def sb3_suite(session: nox.Session, part: str) -> None:
    """Run SB3's own tests under `stepwell run`, from its source distribution."""
    extras = "opencv-python-headless", "pandas", "tensorboard", "tqdm", "pygame-ce", "pytest"
    install(session, ".[plot,sb3]", "setuptools", *extras, torch=True)
    program = "import stable_baselines3 as it; print(it.__version__)"
    version = str(session.run("python", "-c", program, silent=True, stderr=None)).strip()
    with tempfile.TemporaryDirectory() as folder:
        download = "download", "-q", "--no-deps", "--no-binary=:all:", "--no-build-isolation"
        session.run("python", "-m", "pip", *download, "-d", folder, f"stable-baselines3=={version}")
        (archive,) = Path(folder).iterdir()
        shutil.unpack_archive(archive, folder)
        paths = [f"tests/test_{name}.py" for name in SB3_TESTS[part]]
        with session.chdir(Path(folder, archive.name.removesuffix(".tar.gz"))):
            command = "stepwell", "run", "-m", "pytest", "-q", "-m", "not expensive", *paths
            session.run(*command, env=KEEP_BYTECODE | {"OMP_NUM_THREADS": "1"})


@nox.session(default=False, tags=["integration"])
def minihack(session: nox.Session) -> None:
    """Test with MiniHack, on the Gymnasium 1.2.0 that it pins, and with the fences of Arm."""
    pinned = "gymnasium==1.2.0", "setuptools<81"  # MiniHack imports pkg_resources.
    install(session, "-e", ".", *pinned, "minihack", "minigrid", *groups("test"))
    ring = [f"tests/contract/test_{name}.py" for name in ("waking", "infos", "subsets")]
    chosen = "-m", "not needs", "-k", "not threads:True"
    pytest(session, *PARALLEL, *ADAPTERS, *ring, STREAMS, MINIHACK, *chosen, **like("arm"))


@nox.session(default=False, tags=["integration"])
def metaworld(session: nox.Session) -> None:
    """Evaluate on Meta-World, which holds MuJoCo back."""
    install(session, "-e", ".", "metaworld>=3.1", *groups("test"))
    pytest(session, METAWORLD)


@nox.session(default=False, tags=["integration"])
def ray(session: nox.Session) -> None:
    """Test on Gymnasium 1.2.2, which RLlib pins; with RLlib; and on a cluster of two nodes."""
    optional = groups("test", "agents")
    install(session, "-e", ".[rllib]", "gymnasium==1.2.2", *optional, torch=True)
    by_file = "-n", "auto", "--dist", "loadfile"
    in_process = "-m", "not needs", "-k", "not workers:2"  # They meet workers below, on Ray.
    pytest(session, *by_file, RLLIB, *ADAPTERS, *in_process)
    pytest(session, DOCS, "-m", needing("ray"))
    faults = [f"tests/faults/test_{it}.py" for it in ("failures_in_rollouts", "paused_commands")]
    on_ray = ON_RAY, *STEPPING, *faults
    pytest(session, *on_ray, "-m", "not needs", STEPWELL_TEST_BACKEND="ray")


@nox.session(default=False, tags=["integration"])
def morl(session: nox.Session) -> None:
    """Run the MORL-Baselines example. Installing it needs a C compiler and GMP's headers."""
    install(session, "-e", ".", "morl-baselines>=1.3", "setuptools", *groups("test"), torch=True)
    pytest(session, f"{TRAINERS}/test_examples.py", "-m", needing("morl_baselines"))


@nox.session(default=False, tags=["integration"])
def mjlab(session: nox.Session) -> None:
    """Test with mjlab, which is large and holds MuJoCo back."""
    install(session, "-e", ".[sb3]", "mjlab>=1.6", *groups("test"), torch=True)
    pytest(session, MJLAB)


LOWEST = [each.replace(">=", "==") for each in PROJECT["project"]["dependencies"]]


def conda_python(session: nox.Session, *specification: str) -> Path:
    prefix = Path(session.create_tmp(), "conda").resolve()
    create = "micromamba", "create", "-q", "-y", "-p", prefix, "-c", "conda-forge"
    session.run(*create, *specification, external=True)
    return prefix


def run_platform_tests(
    session: nox.Session,
    python: Path,
    *requirements: str,
    limits: str = ":",
    tests: str = PLATFORM_TESTS,
) -> None:
    """Install into a new environment of `python`, and run the platform tests under `limits`."""
    folder = Path(session.create_tmp(), "venv")
    session.run("uv", "venv", "-q", "--clear", "--python", python, folder)
    add = "uv", "pip", "install", "-q", "--python", folder
    session.run(*add, ".", *requirements, *groups("test"))
    command = f"{limits} && exec {folder}/bin/python -m pytest -q --no-skips -n 2 {tests}"
    command += " -m 'not needs'"
    session.run("bash", "-c", command, external=True, env=KEEP_BYTECODE)


@nox.session(default=False, tags=["platform"])
@nox.parametrize(
    "package", ["python=3.12", "python=3.13", "python=3.14", "python-freethreading=3.14"]
)
def conda(session: nox.Session, package: str) -> None:
    """Test on one of conda-forge's Pythons. Needs micromamba."""
    python = conda_python(session, package) / "bin/python"
    # These lean on the insides of Python and its library, which differ between versions.
    run_platform_tests(session, python, tests=f"{PLATFORM_TESTS} {FORKS} {STREAMS} {KERNELS}")


@nox.session(default=False, tags=["platform"])
def debian(session: nox.Session) -> None:
    """Test on the system's Python, under limits on file size, address space and descriptors."""
    run_platform_tests(
        session, Path("/usr/bin/python3"), limits="ulimit -f 20000 -v 4000000 -n 200"
    )


@nox.session(default=False, tags=["platform"])
def lowest(session: nox.Session) -> None:
    """Test with the lowest version that each dependency is allowed."""
    run_platform_tests(session, Path(session.bin, "python"), *LOWEST)


@nox.session(default=False, tags=["platform"])
def like_macos(session: nox.Session) -> None:
    """Test stepping and faults on the portable link and the twins, as macOS may get them."""
    install(session, "-e", ".", *groups("test"))
    faults = "fault_table", "failures_in_rollouts", "interrupts", "signal_actions", "subworkers"
    paths = [PLATFORM_TESTS, *STEPPING, *[f"tests/faults/test_{name}.py" for name in faults]]
    pytest(session, *PARALLEL, *paths, "-m", "not needs and not fast_link", **like("macos"))


@nox.session(default=False, tags=["platform"])
def wine(session: nox.Session) -> None:
    """Test on conda-forge's Python for Windows. Needs micromamba, and Debian's wine and wine64."""
    prefix = conda_python(session, "--platform", "win-64", "python=3.11")
    target = "--python-platform", "windows", "--python-version", "3.11"
    # Later typers load a library that needs more of Windows than Wine 8 has.
    typer = [each for each in LOWEST if each.startswith("typer")]
    add = "uv", "pip", "install", "-q", *target, "--target", prefix / "Lib/site-packages"
    # Built apart, or uv would install the NumPy of the build. Both it and the compiler are Linux's.
    wheels = prefix.with_name("wheels")
    session.run("uv", "build", "-q", "--wheel", "-o", wheels, env=TWIN)
    session.run(*add, *wheels.glob("*.whl"), *typer, *groups("test"))
    variables = {"WINEPREFIX": str(prefix.with_name("wine")), "WINEDLLOVERRIDES": "ucrtbase=n,b"}
    variables |= {"WINEDEBUG": "-all", **KEEP_BYTECODE, **TWIN}
    session.run("winecfg", "-v", "win10", external=True, env=variables)
    # Python under Wine starts only if its output is a pipe.
    command = "wine", prefix / "python.exe", "-m", "pytest", "-q", "-p", "no:cacheprovider"
    command += "--no-skips", PLATFORM_TESTS
    print(session.run(*command, external=True, env=variables, silent=True))


@nox.session(default=False, tags=["platform"])
def arm(session: nox.Session) -> None:
    """Test the kernels of training with NEON. Needs micromamba, qemu-user and GCC for aarch64."""
    prefix = conda_python(session, "--platform", "linux-aarch64", "python=3.11")
    packages = prefix / "lib/python3.11/site-packages"
    target = "--python-platform", "aarch64-manylinux_2_28", "--python-version", "3.11"
    wheels = prefix.with_name("wheels")
    session.run("uv", "build", "-q", "--wheel", "-o", wheels, env=TWIN)
    add = "uv", "pip", "install", "-q", *target, "--target", packages
    session.run(*add, "--reinstall-package=stepwell", *wheels.glob("*.whl"), *groups("test"))
    session.install("hatchling", "numpy", "setuptools")
    program = "import hatch_build, json; print(json.dumps(hatch_build.PACKAGES))"
    options = json.loads(str(session.run("python", "-c", program, silent=True, stderr=None)))
    headers = f"-I{prefix}/include/python3.11", f"-I{packages}/numpy/_core/include"
    for package, own in options.items():
        sources, built = (ROOT / "src" / package).glob("*.c"), packages / package / "_extension.so"
        command = "aarch64-linux-gnu-gcc", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"
        session.run(*command, *own, *headers, *sources, "-o", built, external=True, log=False)
    python = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", prefix / "bin/python3.11"
    check = "from stepwell._training.kernels import extension as it; it.use_instruction_set('NEON')"
    session.run(*python, "-c", check, external=True, env=KEEP_BYTECODE)
    # qemu-user can't start a thread in a fork of a process that has threads.
    tests = "-m", "pytest", "-q", "--no-skips", "--noconftest", "-p", "tests.support.skipping"
    session.run(*python, *tests, KERNELS, "-k", "not fork", external=True, env=KEEP_BYTECODE)


@nox.session(default=False, tags=["platform"], venv_backend="venv", reuse_venv=False)
def packaging(session: nox.Session) -> None:
    """Install with pip as users do, with and without a compiler, and then train and benchmark."""
    project = PROJECT["project"]
    tools = "build", "auditwheel", "patchelf", TORCH
    session.install(
        "--no-compile", *tools, *project["dependencies"], *project["optional-dependencies"]["sb3"]
    )
    with tempfile.TemporaryDirectory() as folder:
        session.run("python", "-m", "build", "-o", folder, ROOT, silent=True)
        (built,), (sdist,) = Path(folder).glob("*.whl"), Path(folder).glob("*.tar.gz")
        session.run("auditwheel", "repair", "-w", Path(folder, "portable"), built, silent=True)
        (wheel,) = Path(folder, "portable").glob("*manylinux*.whl")
        Path(folder, "train.py").write_text(TRAINING_SCRIPT)
        last_commit = f"git+{ROOT.as_uri()}"
        for source, has_compiler in (wheel, False), *product([last_commit, sdist], [True, False]):
            variables = {} if has_compiler else {"CC": "no-such-compiler"}
            anew = "--force-reinstall", "--no-deps", "--no-cache-dir"
            session.install(*anew, str(source), env=variables)
            with session.chdir(folder):
                session.run(
                    "stepwell", "run", "--strict", "--parallel", "train.py", env=KEEP_BYTECODE
                )
                check_bench(session, has_compiler or source is wheel)


TRAINING_SCRIPT = """
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
model = PPO("MlpPolicy", make_vec_env("CartPole-v1", 2)).learn(1)
assert (model.rollout_route, model.update_route) == ("workers", "fused")
"""


def check_bench(session: nox.Session, is_accelerated: bool) -> None:
    command = "stepwell", "bench", "Acrobot-v1", "--no-peers", "--rounds=1", "--json"
    report = json.loads(str(session.run(*command, silent=True, stderr=None, env=KEEP_BYTECODE)))
    statuses = {row["name"]: row["status"] for row in report["results"]}
    if statuses["Stepwell"] != "ok" or report["accelerated"] != is_accelerated:
        session.error(f"The installed command did not time Stepwell as expected: {report}")
