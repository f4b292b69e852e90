"""Checkpoint files."""

import pickle
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from cl_lightning.errors import InputError, blame
from cl_lightning.files import check_format, replacing

FORMAT_VERSION = 1


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Read tensors and builtins only, so that no file can run code."""
    with blame(f"cannot read the checkpoint {path}", OSError, EOFError, RuntimeError):
        try:
            checkpoint = torch.load(path, map_location="cpu", weights_only=True) if is_zipfile(path) else None
        except pickle.UnpicklingError:  # whose text advises an unsafe load
            checkpoint = None
    if not isinstance(checkpoint, dict) or "format_version" not in checkpoint:
        raise InputError(f"{path} is not a checkpoint of cl-lightning, or is damaged.")
    check_format(path, checkpoint["format_version"], FORMAT_VERSION)
    return checkpoint


class CheckpointIO(TorchCheckpointIO):
    """Stamps the format version, and never leaves half a file."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with blame(f"cannot write {path}", OSError, RuntimeError), replacing(Path(path)) as partial:
            torch.save(checkpoint | {"format_version": FORMAT_VERSION}, partial)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))
