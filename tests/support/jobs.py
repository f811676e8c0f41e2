"""Runs an example as a scheduler would, with kills of its workers and SIGTERMs to all of it."""

import io
import random
import re
import signal
import subprocess
import sys
import time
import zipfile
from contextlib import suppress

import psutil

from tests.support.scripts import ROOT, environment


def terminate_all(pid):
    """Sends SIGTERM to a process and to each of its descendants, those first."""
    job = psutil.Process(pid)
    for process in [*job.children(recursive=True), job]:
        with suppress(psutil.NoSuchProcess):
            process.terminate()


def kill_a_worker(pid, chance):
    workers = []
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            workers += [child] * (child.name() == "stepwell-worker")
    with suppress(psutil.NoSuchProcess, IndexError):
        chance.choice(workers).kill()


def train(example, folder, updates, terminate_at=(), kill_at=(), seed=0):
    """Starts the example until it finishes. Returns its log, and how often it was started."""
    chance, log, starts = random.Random(seed), "", 0
    command = [sys.executable, ROOT / "examples" / f"{example}.py", "--steps", str(updates * 2048)]
    command += ["--checkpoint", folder if example == "sb3_resume" else folder / "checkpoint.pt"]
    folder.mkdir(exist_ok=True)
    variables = environment({"PYTHONUNBUFFERED": "1"})
    while True:
        starts += 1
        with (
            (folder / "log").open("w") as errors,
            subprocess.Popen(
                command, env=variables, stdout=subprocess.PIPE, stderr=errors, text=True
            ) as job,
        ):
            for line in job.stdout:
                found = re.match(r"(?:update |\| +iterations +\| )(\d+)", line)
                update = found and int(found[1])
                if update in kill_at:
                    time.sleep(chance.uniform(0, 0.1))
                    kill_a_worker(job.pid, chance)
                if update in terminate_at:
                    time.sleep(chance.uniform(0, 0.05))
                    terminate_all(job.pid)
        log += (folder / "log").read_text()
        if job.returncode != 128 + signal.SIGTERM:
            assert job.returncode == 0, log
            return log, starts


def weights_in(folder):
    import torch

    if (path := folder / "checkpoint" / "model.zip").exists():
        with zipfile.ZipFile(path) as packed:
            state = {
                "weights": torch.load(io.BytesIO(packed.read("policy.pth")), weights_only=True)
            }
    else:
        state = torch.load(folder / "checkpoint.pt", weights_only=True)
    return {name: tensor.numpy() for name, tensor in state["weights"].items()}


def episodes_in(folder):
    """The return and length of each row, for each Monitor file."""
    files = sorted(folder.glob("*monitor.csv"))
    return [[row.split(",")[:2] for row in file.read_text().splitlines()[2:]] for file in files]
