"""Kill real commands at random moments, start them again, and compare what they end with to undisturbed runs.

python benchmarks/kills.py [--kills 50] [--seed 0]
"""

import itertools
import json
import logging
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import torch
from jsonargparse import auto_cli
from tabulate import tabulate
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

CLIP = "--config=digits --data.images_per_class=30"
VIM = "--config=vim_digits --data.images_per_class=60 --model.epochs=4 --data.batch_size=32"
JOBS = {  # each starts with an empty feature cache
    "HDSD": f"{CLIP} --model.epochs=60",
    "Deep head": f"{CLIP} --config=deep_head",
    "Inf-SSM": VIM,
    "RAPF, 2 ranks": f"{CLIP} --config=rapf --trainer.devices=2",
    "X-DER and SI, 3 ranks": f"{VIM} --config=xder --config=si --model.epochs=2 --trainer.devices=3",
}
SIGNALS = {  # Ctrl-C reaches a terminal's whole process group, and `kill` one process
    "SIGKILL": (os.kill, signal.SIGKILL),
    "SIGKILL to all": (os.killpg, signal.SIGKILL),
    "SIGTERM": (os.kill, signal.SIGTERM),
    "Ctrl-C": (os.killpg, signal.SIGINT),
}


def start(job: str, folder: Path) -> subprocess.Popen:
    command = [sys.executable, "-m", "cl_lightning", "fit", *JOBS[job].split(), "--trainer.accelerator=cpu"]
    return subprocess.Popen(
        [*command, f"--run_dir={folder / 'run'}"],
        env=os.environ | {"CL_LIGHTNING_CACHE": str(folder / "cache")},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )


def finish(process: subprocess.Popen, *statuses: int) -> None:
    """Wait for all ranks, which share the pipe."""
    log = process.communicate(timeout=600)[1].decode()
    if process.returncode not in (0, *statuses) or "Traceback" in log:
        sys.exit(f"{process.args} ended with {process.returncode}:\n{log}")


def wait_for(process: subprocess.Popen, pattern: str, folder: Path, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and process.poll() is None and not (pattern and any(folder.glob(pattern))):
        time.sleep(0.001 if pattern else 0.01)


def phase(folder: Path, pid: int) -> str:
    """Tell from what a killed run has left how far it was."""
    marks = {"run/.*.partial": "saving", f"run/events*.{pid}": "learning", "run/.lock": "setting up"}
    return next((name for pattern, name in marks.items() if any(folder.glob(pattern))), "starting")


def outcome(folder: Path) -> dict:
    checkpoint, events = torch.load(folder / "run/last.ckpt"), EventAccumulator(str(folder / "run")).Reload()
    scalars = {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    del scalars["speed/images_per_second"]
    results = json.loads((folder / "run/results.json").read_text())
    del results["provenance"]["seconds"]
    state = {key: plain(checkpoint.get(key)) for key in ("state_dict", "callbacks", "head")}
    return state | {"results": results, "curves": scalars}


def plain(value: object) -> object:
    if isinstance(value, dict | list | tuple):
        return [plain(each) for each in (value.items() if isinstance(value, dict) else value)]
    return value.numpy().tobytes() if isinstance(value, torch.Tensor) else value


def stress(job: str, kills: int, scratch: Path, draw: random.Random) -> list:
    whole, broken, began = scratch / "whole", scratch / "broken", time.monotonic()
    wait_for(process := start(job, whole), "run/.lock", whole, 600)
    imports = time.monotonic() - began
    finish(process)
    work, expected = time.monotonic() - began - imports, outcome(whole)
    phases, runs, same = Counter(), 0, 0
    while phases.total() < kills:
        for attempt in itertools.count():
            send, number = SIGNALS[draw.choice(list(SIGNALS))]
            (broken / "run/.last.ckpt.partial").unlink(missing_ok=True)  # or it would pass for the next save
            process = start(job, broken)
            if was_sent := phases.total() < kills and attempt < 5:
                wait_for(process, "", broken, draw.uniform(0.8 * imports, imports + 0.5 * work))
                if draw.random() < 0.25:  # a save is too short to be hit by chance
                    wait_for(process, "run/.last.ckpt.partial", broken, work)
                with suppress(ProcessLookupError):
                    send(process.pid, number)
            # Where Ctrl-C ends another rank first, Lightning kills rank 0 before that can end by itself.
            finish(process, -number, 128 + number, *[-signal.SIGKILL] * (was_sent and send is os.killpg))
            if process.returncode == 0:
                break
            phases[phase(broken, process.pid)] += 1
        if odd := [key for key, value in outcome(broken).items() if value != expected[key]]:
            print(
                f"{job} differs in {odd}: see {shutil.copytree(scratch, mkdtemp(), dirs_exist_ok=True)}",
                file=sys.stderr,
            )
        runs, same = runs + 1, same + (not odd)
        shutil.rmtree(broken)
    return [job, phases.total(), ", ".join(f"{n} {name}" for name, n in phases.most_common()), runs, same]


def main(kills: int = 50, seed: int = 0, jobs: list[str] | None = None) -> None:
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # which notes each resume
    rows, jobs = [], jobs or list(JOBS)
    for job in jobs:
        with TemporaryDirectory() as scratch:
            rows.append(stress(job, -(-kills // len(jobs)), Path(scratch), random.Random(f"{seed} {job}")))
        print(*rows[-1], sep=" | ", file=sys.stderr)
    print(tabulate(rows, ["", "Kills", "While", "Runs", "Identical"], tablefmt="github"))
    sys.exit(any(row[-1] != row[-2] for row in rows))


if __name__ == "__main__":
    auto_cli(main)
