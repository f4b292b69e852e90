"""Class folders: `root/train/cat/1.jpg` beside `root/test/cat/2.jpg`, or unsplit as `root/cat/1.jpg`."""

import logging
import os
from collections.abc import Collection, Iterator
from itertools import groupby
from pathlib import Path

import torch

from cl_lightning.data.classes import readable_names
from cl_lightning.data.images import FileImage, is_image
from cl_lightning.data.source import TEST_NAMES, Source, canonical, ids_of, split_named_in
from cl_lightning.errors import InputError, blame, some
from cl_lightning.tasks.samples import Samples

log = logging.getLogger(__name__)

LITTER = {"__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir", "Icon\r"}


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    with blame(f"cannot list {folder}", OSError):
        visible = [entry for entry in os.scandir(folder) if not entry.name.startswith(".") and entry.name not in LITTER]
    return sorted(visible, key=lambda entry: canonical(entry.name))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()  # the latter raises on a link to itself


def _subfolders(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for entry in filter(_is_folder, _entries(folder)):
        if (first := found.setdefault(canonical(entry.name), Path(entry))) != Path(entry):
            raise InputError(
                f"{folder} has two folders {first.name!r}, whose accents are stored in two ways. Merge them."
            )
    return found


def _files(folder: Path, name: str, visited: set[Path]) -> Iterator[tuple[str, str]]:
    """Yield the name and the path of each file below `folder`. It follows links, but to no folder twice."""
    if (real := folder.resolve()) in visited:
        return
    visited.add(real)
    for entry in _entries(folder):
        if _is_folder(entry):
            yield from _files(Path(entry), f"{name}/{entry.name}", visited)
        else:
            yield f"{name}/{entry.name}", entry.path


def images_below(folder: Path, left_out: list[str], name: str = "") -> Iterator[tuple[str, FileImage]]:
    """Yield each image's name and reference, and add the other files to `left_out`. Links upwards lead nowhere."""
    above = {*folder.resolve().parents, *(parent.resolve() for parent in folder.absolute().parents)} - {
        folder.resolve()
    }
    for its_name, path in _files(folder, name, above):
        if is_image(path):
            yield its_name, FileImage(path)
        else:
            left_out.append(path)


def warn_of(left_out: list[str], reason: str = "as no image that Pillow reads") -> None:
    """Name some files of each kind, so that a thousand notes do not hide one raw photograph."""
    kinds = groupby(
        sorted(left_out, key=lambda path: Path(path).suffix.lower()), lambda path: Path(path).suffix.lower()
    )
    if left_out:
        log.warning("Left out, %s: %s.", reason, "; ".join(some(paths) for _, paths in kinds))


def _warn_of_strays(folder: Path) -> None:
    """Such as a class's link to a disk that is not there."""
    files = (entry for entry in _entries(folder) if not _is_folder(entry))
    strays = [entry.path for entry in files if not Path(entry).is_file() or is_image(entry.path)]
    warn_of(strays, "as outside any class folder or a broken link")


def _read_split(split: Path, classes: list[str]) -> Samples:
    folders, left_out = _subfolders(split), list[str]()
    names, images, labels = [], [], []
    for label, key in enumerate(classes):
        for name, image in images_below(folders[key], left_out, key) if key in folders else ():
            names.append(name)
            images.append(image)
            labels.append(label)
    warn_of(left_out)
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
        if unused := [path.name for path in top if path not in (train, test)]:
            log.warning("Using %s and %s, and leaving out %s beside them.", train, test, some(unused))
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


def read_folders(root: Path, wanted: Collection[str] | None = None, known: Collection[str] = ()) -> Source:
    """List the images under `root`.

    With `wanted`, other class folders are not even opened. Only a model with `known` classes takes uneven splits.
    """
    train, test = _find_splits(root)
    for folder in dict.fromkeys(filter(None, (root, train, test))):
        _warn_of_strays(folder)

    def classes_in(split: Path | None) -> list[str]:
        return [name for name in _subfolders(split) if wanted is None or name in wanted] if split else []

    classes = classes_in(train or test)
    scored = classes_in(test) if test else classes
    only_scored, only_learnt = sorted(set(scored) - set(classes)), sorted(set(classes) - set(scored))
    if unknown := [name for name in readable_names(only_scored) if name not in known]:
        way_out = f" If its images are not sorted by class, pass {train} alone." * (only_scored == scored)
        raise InputError(f"{test} has classes that {train} lacks: {some(unknown)}.{way_out}")
    if only_learnt and not known:
        raise InputError(
            f"{train} has classes that {test} lacks: {some(only_learnt)}. "
            "To leave one unscored, give it an empty folder there."
        )
    learnt = _read_split(train or root, classes if train else [])
    return Source(classes + only_scored, learnt, _read_split(test, classes + only_scored) if test else None)
