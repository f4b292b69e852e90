"""Collects a run's results, and where they came from."""

import hashlib
import platform
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

import torch

from cl_lightning.monitoring.metrics import TaskMetrics
from cl_lightning.runs.config import Settings
from cl_lightning.runs.formats import RESULTS_VERSION, Results
from cl_lightning.runs.methods import method_of
from cl_lightning.runs.papers import figures_for
from cl_lightning.tasks import TaskModule

PACKAGES = ("cl-lightning", "torch", "lightning", "open_clip_torch", "timm", "numba")


def learns_scored(module: TaskModule) -> bool:
    """Whether the saved model has also learnt from the images that it was scored on, after that."""
    is_held_out = module.datamodule.scored_on == "held-out"
    return is_held_out and any(getattr(mechanism, "learns_spare_images", False) for mechanism in module.mechanisms)


def sources(module: TaskModule) -> dict[str, Any]:
    return {
        "weights": module.describe(),
        "learnt_from": module.parent and module.parent.sha256,
        **module.datamodule.describe(),
        "learnt_scored_images": learns_scored(module),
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
        "coverage": coverage._asdict(),
        "last_interval": [*ends] if (ends := coverage.interval(summary["last"])) else None,
        "provenance": {
            **sources(module),
            "content_hash": contents,
            **{key: value for mechanism in module.mechanisms for key, value in mechanism.describe(module).items()},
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
    figures = figures_for(settings, results)
    return results | {"method": method_of(settings, results), "paper": figures and figures._asdict()}
