"""`results.json`, and the table that a run ends with."""

import platform
from importlib.metadata import version
from typing import Any

import torch
from tabulate import tabulate

from cl_lightning.callbacks.task_metrics import TaskMetrics
from cl_lightning.tasks import TaskModule
from cl_lightning.tasks.metrics import seen_accuracy

FORMAT_VERSION = 1
PACKAGES = ("cl-lightning", "torch", "lightning", "open_clip_torch", "timm", "numba")
Results = dict[str, Any]


def collect(module: TaskModule, metrics: TaskMetrics, seconds: float) -> Results:
    device = module.trainer.strategy.root_device
    return {
        "format_version": FORMAT_VERSION,
        "classes": list(module.scenario.classes),
        "task_sizes": list(module.scenario.task_sizes),
        "test_counts": metrics.counts,
        "accuracy_matrix": metrics.matrix,
        **metrics.summary(),
        "provenance": {
            "weights": module.describe(),
            **module.data.describe(),
            "seed": module.seed,
            "exemplars": sum(mechanism.exemplars for mechanism in module.mechanisms),
            "versions": {"python": platform.python_version()} | {name: version(name) for name in PACKAGES},
            "hardware": {
                "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
                "ranks": module.trainer.world_size,
                "machine": platform.machine(),
                "threads": torch.get_num_threads(),
            },
            "seconds": round(seconds, 1),
        },
    }


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def table(results: Results) -> str:
    """One row a task: how the model did just after it, and how the task does at the end."""
    matrix, sizes, counts = results["accuracy_matrix"], results["task_sizes"], results["test_counts"]
    rows = [
        [task + 1, sum(sizes[: task + 1]), seen_accuracy(row, counts), row[task], matrix[-1][task]]
        for task, row in enumerate(matrix)
    ]
    headers = ["Task", "Classes", "All seen", "This task", "At the end"]
    names = {"avg": "Avg", "last": "Last", "aa": "AA", "aia": "AIA", "fm": "FM"}
    summary = "   ".join(f"{name} {percent(results[key])}" for key, name in names.items())
    scored = f"accuracy in percent, on {sum(counts):,} {results['provenance']['scored_on']} images"
    if exemplars := results["provenance"]["exemplars"]:
        scored += f", with {exemplars:,} exemplars kept"
    return f"{tabulate(rows, headers, floatfmt='.2f', missingval='-')}\n\n{summary}   ({scored})"


def comparison(metrics: TaskMetrics, reported: Results, scored_on: str, is_own_data: bool) -> str:
    """Set a new scoring of the final model beside the one that its run reported."""
    columns = (reported["task_sizes"], metrics.counts, metrics.matrix[-1], reported["accuracy_matrix"][-1])
    rows = [[task, *values] for task, values in enumerate(zip(*columns, strict=True), start=1)]
    grid = tabulate(rows, ["Task", "Classes", "Images", "Now", "Reported"], floatfmt=".2f", missingval="-")
    now = metrics.summary()
    last, aa = percent(now["last"]), percent(now["aa"])
    images = f"{sum(metrics.counts):,} {scored_on} images, {'the' if is_own_data else 'not the'} run's own"
    return f"{grid}\n\nLast {last}   AA {aa}   (on {images}; it reported Last {percent(reported['last'])})"
