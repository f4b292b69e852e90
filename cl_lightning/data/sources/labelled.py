"""Images whose classes stand in tables: one as `--data.root`, or those that lie beside the images."""

import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import NamedTuple, cast

import torch

from cl_lightning.data.images import FileImage
from cl_lightning.data.sources.folders import has_class_folders, images_below, read_folders, split_folders, warn_of
from cl_lightning.data.sources.source import TEST_NAMES, Source, canonical, ids_of, split_named_in
from cl_lightning.data.sources.table import NoLabelsError, Row, Table, read_table
from cl_lightning.tasks.samples import Samples
from cl_lightning.utils.errors import InputError, some

log = logging.getLogger(__name__)

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
TINY_IMAGENET = "val_annotations.txt"
STANDARD_TABLES = ("metadata.csv", "metadata.jsonl", "_classes.csv", TINY_IMAGENET)  # Hugging Face's and Roboflow's


class Entry(NamedTuple):
    file: Path
    label: str
    split: str | None
    name: str  # its path from the split's folder on, which decides whether it is held out


class _Finder:
    """Finds the images of a table, whose paths may lack their folder or their suffix, or be another machine's."""

    def __init__(self, table: Path) -> None:
        self.table = table

    @cached_property
    def _by_stem(self) -> dict[str, list[tuple[str, ...]]]:
        found: dict[str, list[tuple[str, ...]]] = {}
        for _, image in images_below(self.table.parent, []):
            file = Path(image.path).relative_to(self.table.parent)
            found.setdefault(canonical(file.stem).casefold(), []).append(file.parts)
        return found

    def _matches(self, typed: PureWindowsPath) -> Iterable[tuple[str, ...]]:
        """Yield the files whose path ends with the typed one, or is the end of it."""
        given = [part.casefold() for part in typed.parts]
        for parts in {*self._by_stem.get(typed.stem.casefold(), ()), *self._by_stem.get(typed.name.casefold(), ())}:
            *folders, name = (canonical(part).casefold() for part in parts)
            is_in_place = all(a == b for a, b in zip(folders[::-1], given[-2::-1], strict=False))
            if is_in_place and given[-1] in (name, Path(name).stem):
                yield parts

    def __call__(self, row: Row, split: str | None) -> Path | None:
        typed = PureWindowsPath(row.path)  # which takes either kind of slash
        file = self.table.parent / os.path.expanduser(typed.as_posix())  # noqa: PTH111  # pathlib raises on `~1.jpg`
        if os.path.isfile(file):  # noqa: PTH113  # and on a cell that is too long for a path
            return file
        matches = sorted(self._matches(typed))
        in_split = [parts for parts in matches if split and split_named_in(parts[0]) == split]
        whole = [parts for parts in matches if len(parts) <= len(typed.parts)]
        matches = in_split or sorted(whole, key=len)[-1:] or matches
        if len(matches) > 1:
            names = some("/".join(parts) for parts in matches)
            raise InputError(f"{self.table}, line {row.line}: {row.path!r} could be any of {names}. Give its folder.")
        return self.table.parent.joinpath(*matches[0]) if matches else None


def _split_in_path(parts: Sequence[str], label: str) -> tuple[str | None, Sequence[str]]:
    """Return the split that a folder of the path names, and the path from there on."""
    for place, part in enumerate(parts[:-1]):
        if part != label and (split := split_named_in(part)):
            return split, parts[place + 1 :]
    return None, parts


def _entries(table: Table, split: str | None) -> list[Entry]:
    """An image's split is its row's, else the table's `split`, else that of the folder that it lies in."""
    find, folder = _Finder(table.path), table.path.parent
    files = {row: find(row, row.split or split) for row in table.rows if row.label}
    if missing := [row for row, file in files.items() if not file]:
        names = some(row.path[:200] for row in missing)
        raise InputError(f"{table.path} lists images that are not there, from line {missing[0].line} on: {names}.")
    entries, by_path = [], []
    for row, file in cast(dict[Row, Path], files).items():
        is_inside = file.is_relative_to(folder)
        its_split, parts = (
            _split_in_path(file.relative_to(folder).parts, row.label) if is_inside else (None, file.parts)
        )
        entries.append(Entry(file, row.label, row.split or split, "/".join(parts)))
        by_path.append(its_split)
    if None in by_path or "train" not in by_path:  # a class's folder may be called "test tube"
        return entries
    return [entry._replace(split=entry.split or each) for entry, each in zip(entries, by_path, strict=True)]


def _repeats_the_folders(entries: Sequence[Entry]) -> bool:
    """Whether nine in ten images have the label that is commonest in their folder, and no two folders share one."""
    pairs = Counter((entry.name.rpartition("/")[0].partition("/")[0], entry.label) for entry in entries)
    commonest = {folder: (label, count) for (folder, label), count in pairs.most_common()[::-1]}
    is_one_to_one = len({label for label, _ in commonest.values()}) == len(commonest)
    return is_one_to_one and sum(count for _, count in commonest.values()) >= 0.9 * len(entries)


def _covers_its_folders(entries: Sequence[Entry], root: Path) -> bool:
    """Whether they are most of the images in the folders that they lie in, and not a list of some mistakes."""
    tops = {root / each.file.relative_to(root).parts[0] for each in entries if each.file.is_relative_to(root)}
    return 2 * len(entries) > sum(1 for top in tops if top.is_dir() for _ in images_below(top, []))


def _tables_in(folder: Path) -> list[Path]:
    if standard := [folder / name for name in STANDARD_TABLES if (folder / name).is_file()]:
        return standard[:1]
    tables = (path for path in sorted(folder.iterdir()) if path.suffix.lower() in TABLE_SUFFIXES and path.is_file())
    return [path for path in tables if not path.name.startswith(".") and "submission" not in path.name.lower()]


def _split_of_table(path: Path) -> str | None:
    """`train_val.csv` is for training, and `train_test_split.csv` holds both splits."""
    named = {split_named_in(word) for word in re.split(r"[\W_]+", path.stem)}
    if "train" in named:
        return None if "test" in named else "train"
    return split_named_in(path.stem)


def _candidates(root: Path, has_folders: bool) -> list[tuple[Table, str | None]]:
    """Return the tables that hold labels, each with the split that its folder or its name says."""
    found = []
    for folder, split in {root: None, **split_folders(root)}.items():
        for path in _tables_in(folder):
            try:
                table = read_table(path)
            except NoLabelsError:
                continue
            except InputError:
                if has_folders and path.name not in STANDARD_TABLES:  # a file that is about something else
                    continue
                raise
            if "probability" not in table.header:  # the output of `predict`
                found.append((table, split or _split_of_table(path)))
    sure = [(table, split) for table, split in found if not table.is_guess or table.path.name == TINY_IMAGENET]
    found = sure if sure or has_folders else found
    return [each for each in found if each[1]] if any(split == "train" for _, split in found) else found


def _beside_class_folders(table: Table, split: str | None, root: Path) -> list[Entry]:
    """Return a table's entries if it says more than the folders do, and is plainly meant to."""
    if table.path.name in STANDARD_TABLES:
        entries = _entries(table, split)
        return [] if all(each.label.isdecimal() for each in entries) and _repeats_the_folders(entries) else entries
    try:
        entries = _entries(table, split)
    except InputError:  # it is about other images
        return []
    if _repeats_the_folders(entries) or not _covers_its_folders(entries, root):
        return []
    if split not in TEST_NAMES:
        raise InputError(
            f"{root} is ambiguous: {table.path.name} gives other labels than its folders do. To learn those, pass "
            "that table as --data.root. To learn the folders, move it away."
        )
    return entries


def find_labels(root: Path) -> list[Entry]:
    """Read the tables in `root` and in its splits' folders: one for each split, or one for all."""
    has_folders, entries, used = has_class_folders(root), [], dict[str | None, Path]()
    for table, split in _candidates(root, has_folders):
        if found := _beside_class_folders(table, split, root) if has_folders else _entries(table, split):
            if (other := used.setdefault(split, table.path)) != table.path:
                raise InputError(
                    f"Both {other} and {table.path} hold labels. Pass one as --data.root, or move one away."
                )
            entries += found
    if used:
        log.info("The labels come from %s.", some(map(str, used.values())))
    return entries


def _samples(entries: Sequence[Entry], classes: list[str]) -> Samples:
    entries, label_of = sorted(entries, key=lambda each: (each.label, each.name)), {x: n for n, x in enumerate(classes)}
    labels = torch.tensor([label_of[entry.label] for entry in entries], dtype=torch.long)
    return Samples(labels, ids_of(each.name for each in entries), [FileImage(str(each.file)) for each in entries])


def _source(entries: Sequence[Entry], root: Path) -> Source:
    by_split: dict[str | None, list[Entry]] = {}
    for entry in entries:
        by_split.setdefault(entry.split, []).append(entry)
    test = next((name for name in TEST_NAMES if name in by_split), None)
    if unused := [name for name in TEST_NAMES if name in by_split and name != test]:
        log.warning("Scoring on the split %r of %s, and leaving out %s.", test, root, some(unused))
    train, scored = by_split.get(None, []) + by_split.get("train", []), by_split[test] if test else []
    classes = sorted({entry.label for entry in train + scored})
    spellings: dict[str, str] = {}
    for name in classes:
        words = unicodedata.normalize("NFKC", name).casefold().removesuffix(".").split()
        if (other := spellings.setdefault(" ".join(words), name)) != name:
            raise InputError(f"{root} has the labels {other!r} and {name!r}. Spell a class one way.")
    return Source(classes, _samples(train, classes), _samples(scored, classes) if test else None)


def read_labelled_folder(root: Path, entries: list[Entry]) -> Source:
    """A training split that no table covers may have class folders, as Tiny-ImageNet's does."""
    folders = [folder for folder, split in split_folders(root).items() if split == "train"]
    if folders and all(entry.split in TEST_NAMES for entry in entries):
        train = read_folders(folders[0])
        for image, label in zip(train.train.items, train.train.labels.tolist(), strict=True):
            file = Path(image.path)
            entries.append(Entry(file, train.classes[label], "train", file.relative_to(folders[0]).as_posix()))
    listed = {str(entry.file) for entry in entries}
    warn_of([image.path for _, image in images_below(root, []) if image.path not in listed], "for want of a label")
    return _source(entries, root)


def read_labels(path: Path) -> Source:
    """Read the images that one table lists."""
    table = read_table(path)
    warn_of([row.path for row in table.rows if not row.label], f"for want of a label in {path}")
    if not (entries := _entries(table, None)):
        raise InputError(f"{path} lists no image with a label.")
    return _source(entries, path)
