"""Class folders: `root/train/cat/1.jpg` beside `root/test/cat/2.jpg`, or unsplit as `root/cat/1.jpg`."""

import logging
import os
from collections.abc import Collection, Iterator
from itertools import groupby
from pathlib import Path

import torch

from cl_lightning.data.classes import readable_names
from cl_lightning.data.images import SUFFIXES, FileImage, is_image
from cl_lightning.data.sources.source import TEST_NAMES, Source, canonical, ids_of, split_named_in
from cl_lightning.tasks.samples import Samples
from cl_lightning.utils.errors import InputError, blame, some

log = logging.getLogger(__name__)

LITTER = {"__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir", "Icon\r"}
REPORTS = (".html", ".md", ".csv", ".tex")
OUTPUT_MARKS = (".lock", "last.ckpt", "model.json")  # of a run, a features folder or an export


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    with blame(f"cannot list {folder}", OSError):
        visible = [entry for entry in os.scandir(folder) if not entry.name.startswith(".") and entry.name not in LITTER]
    return sorted(visible, key=lambda entry: canonical(entry.name))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()  # the latter raises on a link to itself


def _names_below(folder: Path | str) -> Iterator[str]:
    """Yield the names of all files, hidden ones too, without listing more than is asked for."""
    with blame(f"cannot list {folder}", OSError), os.scandir(folder) as entries:
        for entry in entries:
            yield from _names_below(entry.path) if entry.is_dir(follow_symlinks=False) else [entry.name]


def _is_output(folder: Path) -> bool:
    """Whether it holds something that cl-lightning wrote and no image, as `runs` does."""
    has_output = False
    for name in _names_below(folder):
        if name.lower().endswith(SUFFIXES):
            return False
        has_output = has_output or name in OUTPUT_MARKS or name.endswith(REPORTS)
    return has_output and not any(images_below(folder, []))


def _subfolders(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for entry in filter(_is_folder, _entries(folder)):
        if (first := found.setdefault(canonical(entry.name), Path(entry))) != Path(entry):
            raise InputError(
                f"{folder} has two folders {first.name!r}, whose accents are stored in two ways. Merge them."
            )
    return found


def _top_folders(root: Path) -> list[Path]:
    return [path for path in _subfolders(root).values() if not _is_output(path)]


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


def split_folders(root: Path) -> dict[Path, str]:
    """Return the folders that are named as a split, each with that split. Some may be classes, such as "train"."""
    named = {path: split for path in _subfolders(root).values() if (split := split_named_in(path.name))}
    return {path: split for path, split in named.items() if not _is_output(path)}


def has_class_folders(root: Path) -> bool:
    """Whether two or more folders, in `root` or in one of its splits, could be classes."""
    splits = split_folders(root)
    return len(_top_folders(root)) - len(splits) > 1 or any(len(_subfolders(split)) > 1 for split in splits)


def _inner(split: Path | None) -> Path | None:
    """Archives often unpack to `train/train/cat`."""
    is_doubled = split and [*_subfolders(split)] == [split.name] and _subfolders(split / split.name)
    return split / split.name if split and is_doubled else split


def _find_splits(root: Path) -> tuple[Path | None, Path | None]:
    """Return the folders of the training and the test classes. For unsplit classes, the first is `root`."""
    top, named = _top_folders(root), split_folders(root)
    if not top:
        raise InputError(f"{root} holds no class folders, table of labels, Parquet files or features (docs/data.md).")
    # A class may be called "train", as in CIFAR-100. A split holds class folders, so it has to have subfolders.
    by_length = sorted(named, key=lambda path: len(path.name), reverse=True)  # so `train` wins over `train_extra`
    splits = {named[path]: path for path in by_length if _subfolders(path)}
    kinds, exact = set(named.values()), [path for path, split in named.items() if path.name.lower() == split]
    if not splits and "train" in kinds and len(kinds) > 1 and (len(named) == len(top) or len(exact) > 2):
        raise InputError(
            f"{root} has the splits {some(path.name for path in named)}, but no labels. Sort each split's images "
            "into one folder a class, or add a table with the columns `path` and `label`."
        )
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
    train, test = (split if split == root else _inner(split) for split in _find_splits(root))
    for folder in dict.fromkeys(filter(None, (root, train, test))):
        _warn_of_strays(folder)

    def classes_in(split: Path | None) -> list[str]:
        folders = _subfolders(split) if split else {}
        return [name for name, path in folders.items() if (wanted is None or name in wanted) and not _is_output(path)]

    classes = classes_in(train or test)
    scored = classes_in(test) if test else classes
    only_scored, only_learnt = sorted(set(scored) - set(classes)), sorted(set(classes) - set(scored))
    if unknown := [name for name in readable_names(only_scored) if name not in known]:
        way_out = f" If its images are not sorted by class, pass {train} alone." if only_scored == scored else ""
        raise InputError(f"{test} has classes that {train} lacks: {some(unknown)}.{way_out}")
    if only_learnt and not known:
        raise InputError(
            f"{train} has classes that {test} lacks: {some(only_learnt)}. "
            "To leave one unscored, give it an empty folder there."
        )
    learnt = _read_split(train or root, classes if train else [])
    return Source(classes + only_scored, learnt, _read_split(test, classes + only_scored) if test else None)
