"""What the benchmarks share."""

import platform
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch


def hardware(device: torch.device) -> str:
    """Name the machine, for the head of a table."""
    info = Path("/proc/cpuinfo")  # which only Linux has, and which names no model on ARM
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = model[1] if model else platform.machine()
    gpu = f"{torch.cuda.get_device_name(device)}, " if device.type == "cuda" else ""
    return f"{gpu}{cpu}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}"


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def race(contenders: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Run the contenders in turn, round after round, and return each one's median seconds."""
    times = [{name: seconds(work) for name, work in contenders.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in times) for name in contenders}
