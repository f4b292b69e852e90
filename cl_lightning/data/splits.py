"""Splits that depend on the images' names alone: not on the machine, the seed or the order of a listing."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

import torch
from torch import Tensor

from cl_lightning.data.sources.source import ids_of
from cl_lightning.tasks.samples import Samples, places_in_class
from cl_lightning.utils.errors import InputError, some
from cl_lightning.utils.files import read_text

log = logging.getLogger(__name__)

NOT_LEARNT = -1  # in place of a label


def hold_out(samples: Samples, share: float | None, learnt_scenes: Tensor | None = None) -> tuple[Samples, Samples]:
    """Split each class into the rest and a share, by whole scenes, of which none is among `learnt_scenes`.

    A class of two or more scenes gives at least one, and each keeps one.
    """
    if share is None or not samples:
        return samples, samples[:0]
    _, scene_of, sizes = torch.stack([samples.labels, samples.scenes]).unique(
        dim=1, return_inverse=True, return_counts=True
    )
    scenes, labels = (torch.zeros_like(sizes).scatter(0, scene_of, x) for x in (samples.scenes, samples.labels))
    is_learnt = torch.isin(scenes, scenes[:0] if learnt_scenes is None else learnt_scenes)
    wanted = (samples.labels.bincount().double() * share).round().clamp(min=1)[labels]
    # Scenes go by their ids. Those too large for the share come later, the smallest first, and learnt ones last.
    order = (sizes.where(sizes > wanted, 0) + torch.where(is_learnt, len(samples), 0)).argsort(stable=True)
    order = order[labels[order].argsort(stable=True)]
    images, place = samples.labels.bincount(), places_in_class(labels, order.argsort())
    so_far = sizes[order].cumsum(0)[order.argsort()] - (images.cumsum(0) - images)[labels]
    is_held = ((place == 0) | (so_far <= wanted)) & (so_far < images[labels]) & ~is_learnt
    return samples[~is_held[scene_of]], samples[is_held[scene_of]]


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


def _key_starts(samples: Samples) -> Tensor:
    return torch.tensor([int.from_bytes(key[:8], signed=True) for key in samples.keys], dtype=torch.long)


def fingerprints(samples: Samples, classes: Sequence[str]) -> Tensor:
    """Join the keys of `keyed` samples with their classes. An image that cannot be read is refused elsewhere."""
    return _key_starts(samples) ^ ids_of(classes)[samples.labels]


def learnt_as(samples: Samples, classes: Sequence[str], learnt: Tensor) -> Tensor:
    """Return the label under which each image is among the fingerprints `learnt`: its own, or else another."""
    labels = torch.full_like(samples.labels, NOT_LEARNT)
    if not len(learnt):
        return labels
    (starts, order), learnt = _key_starts(samples).sort(), learnt.sort().values  # sorted, the searches stay in cache
    for label, name in enumerate(ids_of(classes)):
        nearest = learnt[torch.searchsorted(learnt, starts ^ name).clamp(max=len(learnt) - 1)]
        labels[order[nearest == starts ^ name]] = label
    return samples.labels.where(torch.isin(fingerprints(samples, classes), learnt), labels)


def split_hash(classes: list[str], *splits: Samples) -> str:
    """Fingerprint which image is in which split and class, whatever the order of the images or the classes."""
    digest = hashlib.sha256()
    for samples in splits:
        pairs = (samples.ids ^ ids_of(classes)[samples.labels]).sort().values
        digest.update(hashlib.sha256(pairs.numpy().astype("<i8").tobytes()).digest())
    return digest.hexdigest()[:16]
