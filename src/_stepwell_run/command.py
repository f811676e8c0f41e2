"""The entry point of the `stepwell` command, and all of `stepwell run` before the script."""

import argparse
import json
import os
import signal
import subprocess
import sys
from importlib.util import find_spec
from typing import NoReturn

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
_MISUSED = 2


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_MISUSED, f"stepwell: {message}\n")


def parser() -> argparse.ArgumentParser:
    made = _Parser(
        "stepwell run",
        "stepwell run [OPTIONS] (SCRIPT | -m MODULE) [ARGUMENTS]",
        "Run a script as python would, with SB3's algorithms and parallel environments sped up.",
        allow_abbrev=False,
    )
    made.add_argument(
        "--parallel",
        action="store_true",
        help="Move each DummyVecEnv and SyncVectorEnv of several environments to workers too.",
    )
    made.add_argument(
        "--on-failure",
        choices=["raise", "restart", "replay"],
        help="What follows an exception or a crash, in the environments that are in workers.",
    )
    made.add_argument(
        "--strict",
        action="store_true",
        help="Raise an error if a rollout or an update takes SB3's own code.",
    )
    return made


def main() -> None:
    if sys.argv[1:2] == ["run"]:
        run(sys.argv[2:])
    from stepwell._tools.cli import main as other_commands

    other_commands()


def run(arguments: list[str]) -> NoReturn:
    """Become the Python that runs the script. Arguments after the script's name are its own."""
    reader, at = parser(), 0
    while at < len(arguments) and _is_an_option(arguments[at]):
        at += 2 if arguments[at] == "--on-failure" else 1
    options, program = reader.parse_args(arguments[:at]), arguments[at:]
    program = program[1:] if program[:1] == ["--"] else program
    if program in ([], ["-m"]):
        reader.error("name a script, or a module after -m")
    if not (program[0].startswith("-m") or program[0] == "-" or os.path.exists(program[0])):
        reader.error(f"there is no script {program[0]!r}. For a module, put -m before its name.")
    if options.strict and not find_spec("stable_baselines3"):
        reader.error("--strict is about Stable-Baselines3, which is not installed")

    paths = os.environ.get("PYTHONPATH")
    variables = os.environ | {
        "STEPWELL_RUN": json.dumps({"options": vars(options), "paths": paths}),
        "PYTHONPATH": os.pathsep.join(filter(None, [_STARTUP, paths])),
    }
    command = [sys.executable, *program]
    if os.name == "nt":  # It can't replace a process. Ctrl-C reaches both.
        signal.signal(signal.SIGINT, lambda number, frame: None)
        sys.exit(subprocess.call(command, env=variables))
    os.execve(sys.executable, command, variables)


def _is_an_option(argument: str) -> bool:
    return argument.startswith("-") and argument not in ("-", "--") and argument[:2] != "-m"
