"""Checks a GPU in under eight minutes and with no download, and prints a Markdown table (docs/checking-a-gpu.md)."""

# It imports little, so that it can say what an environment lacks. Each part is a process of its own.

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
FOR_TESTS = ("hypothesis", "mpmath", "onnxruntime", "pytest")
Row = tuple[str, str, str]  # the part, the measure and the result


class Part(NamedTuple):
    """A command, and the second of the whole check by which it must end. So it also gets the time that others left."""

    name: str
    command: list[str]
    deadline: float
    is_test: bool = False


def device_tests() -> list[str]:
    """Return the files with a test that takes the fixture `device`. The others may import packages that are absent."""
    takes_device = re.compile(r"def test_\w+\([^)]*\bdevice\b")
    paths = sorted(ROOT.glob("tests/**/test_*.py"))
    return [str(path.relative_to(ROOT)) for path in paths if takes_device.search(path.read_text(encoding="utf-8"))]


def stages(device: str, workers: int) -> list[list[Part]]:
    """The parts of a stage run side by side. The timings have the machine to themselves."""

    def tests(name: str, selection: str, processes: int) -> Part:
        command = [sys.executable, "-m", "pytest", "-q", f"--device={device}", *device_tests()]
        parallel = ["-n", str(processes), "--dist=worksteal"] if processes > 1 and find_spec("xdist") else []
        return Part(name, [*command, "-k", selection, *parallel], 250, is_test=True)

    def timings(name: str, deadline: float) -> list[Part]:
        return [Part(name, [sys.executable, "benchmarks/gpu_timings.py", name.lower(), device], deadline)]

    ddp, bf16 = "test_ddp", "(bfloat16 or precision or autocast)"
    all_tests = [
        tests("CUDA" if device == "cuda" else "CPU", f"not {ddp} and not {bf16}", workers),
        tests("NCCL" if device == "cuda" else "gloo", ddp, workers // 4),
        tests("bf16", f"{bf16} and not {ddp}", workers // 4),
    ]
    return [all_tests, timings("Encoder", 345), timings("Scan", 395), timings("Vim", 460)]


def is_installed(name: str) -> bool:
    return any(distributions(name=name))


def environment(scratch: Path) -> dict[str, str]:
    """Let the parts import this checkout, installed or not, and keep them off the network."""
    if not is_installed(PROJECT["name"]):  # a run records the version from the package's metadata
        (info := scratch / f"cl_lightning-{PROJECT['version']}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {PROJECT['name']}\nVersion: {PROJECT['version']}\n")
    given = [Path(place).absolute() for place in os.environ.get("PYTHONPATH", "").split(os.pathsep) if place]
    places = os.pathsep.join(map(str, [ROOT, scratch, *given]))  # absolute, since tests change the working folder
    return os.environ | {"PYTHONPATH": places, "HF_HUB_OFFLINE": "1"}


def _end(process: subprocess.Popen) -> None:
    """End a part together with all processes that it started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _outcome(part: Part, process: subprocess.Popen, log: Path, started: float) -> tuple[list[Row], bool]:
    """Wait for a part. Return its rows, those of an unfinished one too, and whether it passed."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(max(0, started + part.deadline - time.monotonic()))
    status = process.poll()
    _end(process)
    lines = log.read_text(errors="replace").strip().splitlines() or ["no output"]
    if part.is_test:
        rows = [(part.name, "Tests", lines[-1])] if status is not None else []
    else:
        rows = [(part.name, *line.split("\t")) for line in lines if re.fullmatch(r"[^\t]+\t[^\t]+", line)]
    if status == 0 and rows and (not part.is_test or "passed" in lines[-1]):
        return rows, True
    if status is None:
        reason = "It ran out of time."
    elif status == 0:
        reason = "It checked nothing."
    else:
        reason = f"Exit status {status}." if part.is_test else lines[-1][:200].rstrip(".") + "."
    return [*rows, (part.name, "**FAILED**", f"{reason} See {log}")], False


def run(stages: Sequence[Sequence[Part]], logs: Path, started: float) -> Iterator[tuple[list[Row], bool]]:
    """Yield each part's outcome, whatever became of the others."""
    logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        variables = environment(Path(scratch))
        for stage in stages:
            print("Running:", ", ".join(part.name for part in stage), file=sys.stderr)
            with ExitStack() as stack:
                running = []
                for part in stage:
                    file = stack.enter_context((log := logs / f"{part.name.lower()}.log").open("w"))
                    own = variables | {"OMP_NUM_THREADS": "1"} if part.is_test else variables
                    process = subprocess.Popen(
                        part.command, stdout=file, stderr=file, cwd=ROOT, env=own, start_new_session=True
                    )
                    stack.callback(_end, process)
                    running.append((part, process, log))
                yield from (_outcome(*each, started) for each in running)


def main(arguments: Sequence[str] | None = None) -> None:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses it at a small size")
    parser.add_argument("--logs", type=Path, default=Path("build/gpu-check"), help="the folder for each part's log")
    options = parser.parse_args(arguments)
    needed = [*(re.split(r"[^\w-]", each)[0] for each in PROJECT["dependencies"]), *FOR_TESTS]
    lacking = [name for name in needed if not is_installed(name)]
    if "torch" in lacking or "tabulate" in lacking:
        sys.exit(f"gpu-check: {sys.executable} lacks {', '.join(lacking)}. Run `make install`, or set PYTHON.")
    import torch
    from common import hardware
    from tabulate import tabulate

    workers = min((os.cpu_count() or 1) // 2, 8)
    if options.device == "cuda":
        if not torch.cuda.is_available():
            sys.exit(f"gpu-check: PyTorch {torch.__version__} sees no CUDA GPU. To rehearse, pass ARGS='--device cpu'.")
        workers = min(workers, torch.cuda.get_device_properties(0).total_memory // 2**32)  # each has CUDA contexts
    if lacking:
        print(f"gpu-check: {sys.executable} lacks {', '.join(lacking)}, so some parts will fail.", file=sys.stderr)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so that the parts end too
    outcomes = list(run(stages(options.device, workers), options.logs, started))
    rows = [[cell.replace("|", r"\|") for cell in row] for own, _ in outcomes for row in own]
    print(f"{hardware(torch.device(options.device))}, {time.monotonic() - started:.0f} seconds\n")
    print(tabulate(rows, ["Part", "Measure", "Result"], "github"))
    sys.exit(0 if all(has_passed for _, has_passed in outcomes) else 1)


if __name__ == "__main__":
    main()
