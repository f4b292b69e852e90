"""Collects a run's results and where they came from, and checks a stored run against the present one."""

import hashlib
import platform
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

import torch

from cl_lightning.data.sources.source import canonical
from cl_lightning.monitoring.metrics import TaskMetrics
from cl_lightning.runs.config import Settings
from cl_lightning.runs.formats import RESULTS_VERSION, Results
from cl_lightning.runs.identity import weight_differences
from cl_lightning.runs.papers import figures_for
from cl_lightning.tasks import TaskCallback, TaskModule
from cl_lightning.tasks.previous_run import PreviousRun
from cl_lightning.tasks.titles import method_title
from cl_lightning.utils.errors import InputError, some

PACKAGES = ("cl-lightning", "torch", "lightning", "open_clip_torch", "timm", "numba")
OTHER_IMAGES = "began on other data, or its images have changed (data.root, data.split_file)"


def sources(module: TaskModule) -> dict[str, Any]:
    return {
        "weights": module.describe(),
        "learnt_from": module.parent and module.parent.sha256,
        **module.datamodule.describe(),
        "learnt_scored_images": module.learns_scored,
    }


def content_hash(module: TaskModule, fingerprints: Iterable[torch.Tensor]) -> str:
    """Tell apart data sets whose images have the same names. Features and the images behind them cannot be compared."""
    digest = hashlib.sha256(torch.cat([*fingerprints]).unique().numpy().astype("<i8").tobytes()).hexdigest()
    return f"{'features' if module.datamodule.origin else 'images'}:{digest[:16]}"


def collect(module: TaskModule, metrics: TaskMetrics, settings: Settings, contents: str, seconds: float) -> Results:
    device, summary = module.trainer.strategy.root_device, metrics.summary()
    coverage = module.datamodule.coverage(sum(module.scenario.task_sizes[: len(metrics.matrix)]))
    results = {
        "format_version": RESULTS_VERSION,
        "classes": list(module.scenario.classes),
        "task_sizes": list(module.scenario.task_sizes),
        "test_counts": metrics.counts,
        "accuracy_matrix": metrics.matrix,
        **summary,
        "method": method_title(module.titles()),
        "headline_scores": list(module.headline_scores),
        "coverage": coverage._asdict(),
        "last_interval": [*ends] if (ends := coverage.interval(summary["last"])) else None,
        "provenance": {
            **sources(module),
            "content_hash": contents,
            **module.findings(),
            "seed": module.seed,
            "exemplars": module.exemplars(),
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
    figures = figures_for(settings, results)
    return results | {"paper": figures and figures._asdict()}


class WeightCheck(TaskCallback[TaskModule]):
    """Refuses pretrained weights other than a stored run's, before any image is encoded."""

    def __init__(self, previous: PreviousRun) -> None:
        self.path, self.weights = previous.path.parent, previous.provenance["weights"]

    def on_build(self, module: TaskModule) -> None:
        if odd := weight_differences(self.weights, module.describe()):
            raise InputError(f"{self.path} was trained on weights with another {some(odd)}.")


def change_since(stored: Results, module: TaskModule) -> str | None:
    """Say what is no longer as it was when a run began, apart from the settings, the weights and the images' bytes."""
    then, now = stored["provenance"], sources(module)
    if then["learnt_from"] != now["learnt_from"]:
        return "began from another model"
    classes = [*map(canonical, stored["classes"])], [*map(canonical, module.scenario.classes)]
    if classes[0] != classes[1] or tuple(stored["task_sizes"]) != module.scenario.task_sizes:
        return "began with other classes, or another order of them (data.root, data.class_order)"
    return OTHER_IMAGES if then["split_hash"] != now["split_hash"] else None
