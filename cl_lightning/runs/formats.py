"""The files of a run folder and of an export. It imports nothing slow."""

from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from cl_lightning.utils.errors import blame

CHECKPOINT, RESULTS, CONFIG = "last.ckpt", "results.json", "config.yaml"
CONFIG_HEADER = "# The resolved settings of this run.\n"  # by which a run's own config is known
DESCRIPTION, TENSORS = "model.json", "model.safetensors"
MISFITS = (KeyError, TypeError, ValueError, RuntimeError, AttributeError)  # of a description and its tensors


def classifier_of(backbone: str) -> Any:
    """Return the class that predicts for a backbone. A file can name one of this package's alone."""
    with blame(f"cannot load the backbone {backbone!r}", ImportError):
        return resolve_name(f"cl_lightning.{backbone}.classifier:{backbone.title()}Classifier")


def is_export(path: Path) -> bool:
    return path.name in (DESCRIPTION, TENSORS) or (path / DESCRIPTION).is_file()


RESULTS_VERSION = 1
Results = dict[str, Any]
