"""Class folders: `root/train/cat/1.jpg` beside `root/test/cat/2.jpg`, or unsplit as `root/cat/1.jpg`."""

import logging
import os
from collections.abc import Collection, Iterator
from pathlib import Path

import torch

from cl_lightning.data.images import SUFFIXES, FileImage
from cl_lightning.data.source import TEST_NAMES, TRAIN_NAMES, Source, canonical, ids_of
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


def read_folders(root: Path, wanted: Collection[str] | None = None) -> Source:
    """List the images under `root`. With `wanted`, other class folders are not even opened."""
    top = {name.lower(): path for name, path in _subfolders(root).items()}
    if not top:
        raise InputError(f"{root} holds no class folders, Parquet files or features (see docs/data.md).")
    trains = [top[name] for name in TRAIN_NAMES if name in top]
    tests = [top[name] for name in TEST_NAMES if name in top]
    # A class may be called "train", as in CIFAR-100. A split holds class folders, and no images of its own.
    train = next((folder for folder in trains if _subfolders(folder)), None)
    test = next((folder for folder in tests if _subfolders(folder)), None)
    if train and tests and not test:
        raise InputError(f"{tests[-1]} has no class folders. Sort its images into one folder a class, as in {train}.")
    if not train and len(top) > len(tests):
        train, test = root, None

    def classes_in(split: Path | None) -> list[str]:
        return [name for name in _subfolders(split) if wanted is None or name in wanted] if split else []

    classes = classes_in(train or test)
    if unknown := [name for name in classes_in(test) if name not in classes]:
        raise InputError(f"{test} has classes that {train} lacks: {some(unknown)}.")
    return Source(
        classes, _read_split(train or root, classes if train else []), _read_split(test, classes) if test else None
    )
