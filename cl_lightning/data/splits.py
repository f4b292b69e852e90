"""Splits that depend on the images' names alone: not on the machine, the seed or the order of a listing."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

import torch
from torch import Tensor

from cl_lightning.data.source import ids_of
from cl_lightning.errors import InputError, some
from cl_lightning.files import read_text
from cl_lightning.tasks.samples import Samples, places_in_class

log = logging.getLogger(__name__)


def hold_out(samples: Samples, share: float | None) -> tuple[Samples, Samples]:
    """Split each class into the rest and a share. A class of two or more gives at least one, and each keeps one."""
    if share is None:
        return samples, samples[:0]
    place, size = places_in_class(samples.labels, samples.ids), samples.labels.bincount()[samples.labels]
    held = place < (size.double() * share).round().clamp(min=1).minimum(size - 1)
    return samples[~held], samples[held]


def cap(samples: Samples, images_per_class: int | None) -> Samples:
    return (
        samples
        if images_per_class is None
        else samples[places_in_class(samples.labels, samples.ids) < images_per_class]
    )


def split_by_list(samples: Samples, path: Path) -> tuple[Samples, Samples]:
    """Split by a file with a line `train`, paths such as `n02051845/art_0.jpg`, a line `test`, and more paths."""
    listed: dict[str, list[str]] = {}
    section = None
    for number, line in enumerate(map(str.strip, read_text(path).splitlines()), start=1):
        if line.lower() in ("train", "test"):
            section = listed.setdefault(line.lower(), [])
        elif line and section is None:
            raise InputError(f"{path}, line {number}: expected `train` or `test` before the first path.")
        elif line and section is not None:
            section.append(PureWindowsPath(line).as_posix())
    train, test = listed.get("train"), listed.get("test")
    if not train or not test:
        raise InputError(f"{path} must list paths under both a line `train` and a line `test`.")
    if both := sorted(set(train) & set(test)):
        raise InputError(f"{path} lists images under both `train` and `test`: {some(both)}.")
    if len(samples.ids.unique()) < len(samples):
        raise InputError(f"{path} cannot tell the images apart: the data's own splits have paths in common.")
    known = torch.isin(ids_of(train + test), samples.ids).tolist()
    if absent := [name for name, is_known in zip(train + test, known, strict=True) if not is_known]:
        raise InputError(f"{path} lists images that the data lacks: {some(absent)}.")
    kept, held = (samples[torch.isin(samples.ids, ids_of(names))] for names in (train, test))
    if unlisted := len(samples) - len(kept) - len(held):
        log.warning("Left out %d images that %s does not list.", unlisted, path)
    return kept, held


def fingerprints(samples: Samples, classes: Sequence[str]) -> Tensor:
    """Join the keys of `keyed` samples with their classes. An image that cannot be read is refused elsewhere."""
    starts = torch.tensor([int.from_bytes(key[:8], signed=True) for key in samples.keys], dtype=torch.long)
    return starts ^ ids_of(classes)[samples.labels]


def split_hash(classes: list[str], *splits: Samples) -> str:
    """Fingerprint which image is in which split and class, whatever the order of the images or the classes."""
    digest = hashlib.sha256()
    for samples in splits:
        pairs = (samples.ids ^ ids_of(classes)[samples.labels]).sort().values
        digest.update(hashlib.sha256(pairs.numpy().astype("<i8").tobytes()).digest())
    return digest.hexdigest()[:16]
