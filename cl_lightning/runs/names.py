"""The names of the files in a run folder and in an export."""

from pathlib import Path

CHECKPOINT, RESULTS, CONFIG = "last.ckpt", "results.json", "config.yaml"
CONFIG_HEADER = "# The resolved settings of this run.\n"  # by which a run's own config is known
DESCRIPTION, TENSORS = "model.json", "model.safetensors"


def is_export(path: Path) -> bool:
    return path.name in (DESCRIPTION, TENSORS) or (path / DESCRIPTION).is_file()
