"""The files of a run folder and of an export. It imports nothing slow."""

from pathlib import Path
from typing import Any

from cl_lightning.tasks.scores import Coverage

CHECKPOINT, RESULTS, CONFIG = "last.ckpt", "results.json", "config.yaml"
CONFIG_HEADER = "# The resolved settings of this run.\n"  # by which a run's own config is known
DESCRIPTION, TENSORS = "model.json", "model.safetensors"


def is_export(path: Path) -> bool:
    return path.name in (DESCRIPTION, TENSORS) or (path / DESCRIPTION).is_file()


RESULTS_VERSION = 1
Results = dict[str, Any]


def coverage(results: Results) -> Coverage:
    return Coverage(**results["coverage"])
