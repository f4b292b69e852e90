"""Parquet files in the Hugging Face image layout: `train-*.parquet`, with an image column and a label column."""

import json
import os
import threading
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import cast

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

from cl_lightning.data.classes import Benchmark
from cl_lightning.data.images import decode
from cl_lightning.data.sources.source import TEST_NAMES, Source, canonical, numbered, split_named_in
from cl_lightning.tasks.samples import OnDisk, Samples
from cl_lightning.utils.errors import InputError, blame, some

LABEL_COLUMNS = ("label", "fine_label", "labels")
_reading = threading.Lock()  # so that threads which want the same row group read it once


@dataclass(frozen=True, slots=True, eq=False)
class RowGroup:
    path: Path
    column: str
    index: int


@lru_cache(maxsize=16)
def _contents(group: RowGroup) -> pa.Array:
    table = pq.ParquetFile(group.path).read_row_group(group.index, columns=[group.column])
    return table.column(0).combine_chunks().field("bytes")


@dataclass(frozen=True, slots=True)
class ParquetImage(OnDisk):
    group: RowGroup
    row: int

    def __str__(self) -> str:
        return f"{self.group.path} (row {self.row} of group {self.group.index})"

    def content(self) -> bytes:
        with _reading:
            return _contents(self.group)[self.row].as_py() or b""

    def status(self) -> os.stat_result:
        return self.group.path.stat()

    def open(self, draft: int = 0) -> Image.Image:
        return decode(self.content(), draft)


def parquet_files(root: Path) -> list[Path]:
    """Find Parquet files in `root` or one folder down, where the hub's repositories keep them."""
    found = [*root.glob("*.parquet")] or [*root.glob("*/*.parquet")]
    return sorted(path for path in found if not path.name.startswith("."))


def _mended(classes: list[str]) -> list[str]:
    """Hugging Face's CIFAR-100 spells one class `cra`."""
    mended = ["crab" if name == "cra" else name for name in classes]
    return mended if mended == cast(Benchmark, Benchmark.load("cifar100")).names else classes


def _read_file(path: Path) -> tuple[list[ParquetImage], list[str | None], list[str]]:
    """Return a file's images, each one's class (None if it has no label), and the classes that the file declares."""
    with blame(f"cannot read {path}", OSError, pa.ArrowException):
        file = pq.ParquetFile(path)
        schema = file.schema_arrow
        image = next((f.name for f in schema if pa.types.is_struct(f.type) and "bytes" in f.type.names), None)
        label = next((name for name in LABEL_COLUMNS if name in schema.names), None)
        if not image or not label:
            raise InputError(
                f"{path} needs a column of images and one called {' or '.join(LABEL_COLUMNS)}, "
                f"but has {some(schema.names)}."
            )
        values = file.read(columns=[label]).column(0).to_pylist()
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    declared = info.get("features", {}).get(label, {}).get("names", [])
    if not declared and not all(isinstance(value, str | None) for value in values):
        raise InputError(f"{path} does not name its classes: {label} must hold names, or be a ClassLabel.")
    declared = _mended([canonical(name) for name in declared])
    name_of = dict(enumerate(declared))
    groups = [RowGroup(path, image, index) for index in range(file.num_row_groups)]
    images = [ParquetImage(g, row) for g in groups for row in range(file.metadata.row_group(g.index).num_rows)]
    return images, [name_of.get(value) if declared else value and canonical(value) for value in values], declared


def _read_split(split: str, paths: list[Path], label_of: dict[str, int]) -> Samples | None:
    """Read a split, adding its classes to `label_of`. Return None if no image has a label, as in ImageNet's test."""
    images, names = [], []
    for path in paths:
        more_images, more_names, declared = _read_file(path)
        if None in more_names and any(more_names):
            raise InputError(f"{path}: row {more_names.index(None)} has no valid label.")
        if any(more_names):
            for name in declared or sorted(set(map(str, more_names))):
                label_of.setdefault(name, len(label_of))
            images += more_images
            names += more_names
    return numbered(split, torch.tensor([label_of[str(name)] for name in names]), images) if images else None


def read_parquet(root: Path) -> Source:
    """Read the labels, and leave the images in their files."""
    by_split: dict[str | None, list[Path]] = {}
    for path in parquet_files(root):
        by_split.setdefault(split_named_in(path.relative_to(root).as_posix()), []).append(path)
    if None in by_split and len(by_split) > 1:
        raise InputError(f"{by_split[None][0]} is of no known split. Put `train` or `test` in its name, or move it.")
    label_of: dict[str, int] = {}
    train = _read_split("train", by_split.get("train") or by_split.get(None, []), label_of)
    tests = (_read_split("test", by_split.get(name, []), label_of) for name in TEST_NAMES)
    test = next(filter(None, tests), None)
    return Source(list(label_of), train or numbered("train", torch.empty(0), []), test)
