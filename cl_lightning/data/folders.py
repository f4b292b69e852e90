"""Class folders: `root/train/cat/1.jpg` beside `root/test/cat/2.jpg`, or unsplit as `root/cat/1.jpg`."""

import logging
import os
from collections.abc import Collection, Iterator
from pathlib import Path

import torch

from cl_lightning.data.images import SUFFIXES, FileImage
from cl_lightning.data.source import TEST_NAMES, Source, canonical, ids_of, split_named_in
from cl_lightning.errors import InputError, some
from cl_lightning.tasks.samples import Samples

log = logging.getLogger(__name__)

LITTER = {"__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir"}


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    visible = (entry for entry in os.scandir(folder) if not entry.name.startswith(".") and entry.name not in LITTER)
    return sorted(visible, key=lambda entry: canonical(entry.name))


def _subfolders(folder: Path) -> dict[str, Path]:
    return {canonical(entry.name): Path(entry) for entry in _entries(folder) if entry.is_dir()}


def _files(folder: Path, name: str, above: tuple[Path, ...] = ()) -> Iterator[tuple[str, str]]:
    """Yield the name and the path of each file below `folder`, following links but not their loops."""
    if (real := folder.resolve()) in above:
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _files(Path(entry), f"{name}/{entry.name}", (*above, real))
        else:
            yield f"{name}/{entry.name}", entry.path


def _read_split(split: Path, classes: list[str]) -> Samples:
    folders = _subfolders(split)
    left_out = [entry.path for entry in _entries(split) if entry.name.lower().endswith(SUFFIXES) and entry.is_file()]
    names, images, labels = [], [], []
    for label, key in enumerate(classes):
        for name, path in _files(folders[key], key) if key in folders else ():
            if name.lower().endswith(SUFFIXES):
                names.append(name)
                images.append(FileImage(path))
                labels.append(label)
            else:
                left_out.append(path)
    if left_out:
        log.warning("Left out, as no image that Pillow reads or outside any class folder: %s.", some(left_out))
    return Samples(torch.tensor(labels, dtype=torch.long), ids_of(names), images)


def _find_splits(root: Path) -> tuple[Path | None, Path | None]:
    """Return the folders of the training and the test classes. For unsplit classes, the first is `root`."""
    top = list(_subfolders(root).values())
    if not top:
        raise InputError(f"{root} holds no class folders, Parquet files or features (see docs/data.md).")
    # A class may be called "train", as in CIFAR-100. A split holds class folders, so it has to have subfolders.
    named = {path: split for path in top if (split := split_named_in(path.name))}
    by_length = sorted(named, key=lambda path: len(path.name), reverse=True)  # so `train` wins over `train_extra`
    splits = {named[path]: path for path in by_length if _subfolders(path)}
    train, test = splits.get("train"), next((splits[name] for name in TEST_NAMES if name in splits), None)
    others = [path.name for path in top if path not in (train, test) and named.get(path) not in TEST_NAMES]
    if train and test:
        if others:
            log.warning("Using %s and %s, and leaving out %s beside them.", train, test, some(others))
        return train, test
    if train and others:
        raise InputError(
            f"{root} is ambiguous. If {train.name!r} is the training split, pass it as --data.root, or name the test "
            f"split `test`. If it is a class like {some(others)}, move its images out of its subfolders."
        )
    if train and len(top) > 1:
        flat = next(path for path in top if path != train)
        raise InputError(f"{flat} has no class folders. Sort its images into one folder a class, as in {train}.")
    return (root, None) if others or not (train or test) else (train, test)


def read_folders(root: Path, wanted: Collection[str] | None = None) -> Source:
    """List the images under `root`. With `wanted`, other class folders are not even opened."""
    train, test = _find_splits(root)

    def classes_in(split: Path | None) -> list[str]:
        return [name for name in _subfolders(split) if wanted is None or name in wanted] if split else []

    classes = classes_in(train or test)
    if unknown := [name for name in classes_in(test) if name not in classes]:
        raise InputError(f"{test} has classes that {train} lacks: {some(unknown)}.")
    return Source(
        classes, _read_split(train or root, classes if train else []), _read_split(test, classes) if test else None
    )
