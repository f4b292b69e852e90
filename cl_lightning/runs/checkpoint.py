"""Writing checkpoints, and reading those of every format version."""

import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import torch

from cl_lightning.runs.formats import CHECKPOINT, is_export
from cl_lightning.runs.upgrade import upgrade_checkpoint
from cl_lightning.utils.errors import InputError, blame
from cl_lightning.utils.files import check_format, replacing

FORMAT_VERSION = 4


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    """Stamp the format version, and never leave half a file."""
    with blame(f"cannot write {path}", OSError), replacing(path) as partial, partial.open("wb") as file:
        try:
            torch.save(checkpoint | {"format_version": FORMAT_VERSION}, file)
        except RuntimeError as error:  # PyTorch's complaint about the file's length hides a full disk
            raise error.__context__ or error from None


def _is_whole(path: Path) -> bool:
    """PyTorch writes a checksum for each tensor, but does not compare it."""
    with path.open("rb") as file, suppress(Exception), ZipFile(file) as archive:  # damage raises a dozen kinds
        return archive.testzip() is None
    return False


def read_checkpoint(path: Path, mmap: bool = False) -> dict[str, Any]:
    """Read tensors and builtins only, so that no file can run code. With `mmap`, a tensor is read when it is used."""
    with blame(f"cannot read the checkpoint {path}", OSError, EOFError, RuntimeError, ValueError):
        try:
            checkpoint = torch.load(path, "cpu", weights_only=True, mmap=mmap) if _is_whole(path) else None
        except pickle.UnpicklingError:  # whose text advises an unsafe load
            checkpoint = None
    if not isinstance(checkpoint, dict) or "format_version" not in checkpoint:
        raise InputError(f"{path} is not a checkpoint of cl-lightning, or is damaged.")
    check_format(path, checkpoint["format_version"], FORMAT_VERSION)
    with blame(f"{path} is not a whole checkpoint of a run, since it lacks", KeyError):
        upgrade_checkpoint(checkpoint, no_images=torch.empty(0, dtype=torch.long))
    return checkpoint


def read_finished(run: Path, or_earlier_task: bool = False) -> tuple[Path, dict[str, Any]]:
    """Return the path and the contents of a finished run's checkpoint. `run` is its folder, or the file itself.

    With `or_earlier_task`, it may also be a file that a `ModelCheckpoint` wrote on the way.
    """
    path = run if run.is_file() else run / CHECKPOINT
    if is_export(run):
        raise InputError(f"{run} is an export, which can only predict. Pass the run folder that it came from.")
    if not path.is_file():
        raise InputError(f"{run} is not a run folder: it has no {CHECKPOINT}.")
    checkpoint = read_checkpoint(path, mmap=True)
    if len(checkpoint["results"]["accuracy_matrix"]) < len(checkpoint["results"]["task_sizes"]):
        if path.name == CHECKPOINT:
            raise InputError(f"{run} has not finished. Run its command again to resume it.")
        if not or_earlier_task:
            raise InputError(f"{run} is from before its run's end, so it can only predict and export.")
    return path, checkpoint
