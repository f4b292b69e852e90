"""From `--data.root` and `--data.benchmark` to a source."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from filelock import FileLock
from torchvision.datasets import CIFAR100

from cl_lightning.data.classes import Benchmark, pick_caltech256, readable_names
from cl_lightning.data.sources.builtin import read_cifar100, read_digits
from cl_lightning.data.sources.features import feature_files, read_features
from cl_lightning.data.sources.folders import read_folders
from cl_lightning.data.sources.labelled import TABLE_SUFFIXES, find_labels, read_labelled_folder, read_labels
from cl_lightning.data.sources.parquet import parquet_files, read_parquet
from cl_lightning.data.sources.source import Source
from cl_lightning.utils.errors import InputError
from cl_lightning.utils.files import cache_folder

LAYOUTS = {
    "imagenet100": (
        "ImageNet or its first 100 classes",
        "ROOT/train/n01440764/*.JPEG and ROOT/val/n01440764/*.JPEG, with a folder for each class in both",
    ),
    "imagenet_r": ("ImageNet-R", "ROOT/n01443537/*.jpg, as imagenet-r.tar unpacks"),
    "caltech256": ("Caltech-256", "ROOT/001.ak47/*.jpg, as 256_ObjectCategories.tar unpacks"),
    None: ("the images", "ROOT/cat/1.jpg, or as ROOT/train/cat/1.jpg beside ROOT/test/cat/2.jpg (docs/data.md)"),
}


def _read_default(benchmark: str | None) -> Source:
    if benchmark == "digits":
        return read_digits()
    if benchmark == "cifar100":
        with FileLock(cache_folder() / "cifar100.lock"):
            return read_cifar100(cache_folder(), download=True)
    title, layout = LAYOUTS.get(benchmark, LAYOUTS[None])
    raise InputError(f"Pass --data.root, the folder that holds {title}, laid out as {layout}.")


def _read_root(root: Path, benchmark: Benchmark | None, known: Collection[str]) -> Source:
    if root.is_file() and root.suffix.lower() in (*TABLE_SUFFIXES, ".txt"):
        return read_labels(root)
    if not root.is_dir():
        raise InputError(f"--data.root {root} is not a folder, nor a table of labels saved as CSV.")
    if any(path.exists() for path in feature_files(root)):
        return read_features(root)
    for folder in (root / CIFAR100.base_folder, root):
        if folder.name == CIFAR100.base_folder and folder.is_dir():
            return read_cifar100(folder.parent, download=False)
    if parquet_files(root):
        return read_parquet(root)
    if entries := find_labels(root):
        return read_labelled_folder(root, entries)
    return read_folders(root, {*benchmark.ids, *benchmark.names} if benchmark else None, known)


def read_source(root: Path | None, title: str | None, known: Collection[str] = ()) -> Source:
    """Read whatever `root` holds. A benchmark picks and names its classes, and may need no root."""
    benchmark = Benchmark.load(title)
    source = _read_default(title) if root is None else _read_root(root, benchmark, known)
    if title == "caltech256":
        return pick_caltech256(source, root)
    return benchmark.pick(source, root) if benchmark else replace(source, classes=readable_names(source.classes))
