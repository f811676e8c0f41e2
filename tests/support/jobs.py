"""Runs an example as a scheduler would, with kills of its workers and SIGTERMs to all of it."""

import io
import random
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
    command += ["--checkpoint", folder / "checkpoint.pt"]
    folder.mkdir(exist_ok=True)
    while True:
        starts += 1
        with (
            (folder / "log").open("w") as errors,
            subprocess.Popen(
                command, env=environment(), stdout=subprocess.PIPE, stderr=errors, text=True
            ) as job,
        ):
            for line in job.stdout:
                update = int(line.split()[1]) if line.startswith("update") else None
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

    state = torch.load(folder / "checkpoint.pt", weights_only=True)
    if "model" in state:
        packed = zipfile.ZipFile(io.BytesIO(state["model"])).read("policy.pth")
        state = {"weights": torch.load(io.BytesIO(packed), weights_only=True)}
    return {name: tensor.numpy() for name, tensor in state["weights"].items()}


def episodes_in(folder):
    """The return and length of each row, for each Monitor file."""
    files = sorted(folder.glob("*monitor.csv"))
    return [[row.split(",")[:2] for row in file.read_text().splitlines()[2:]] for file in files]
