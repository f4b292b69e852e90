"""Data sets that a library supplies."""

from pathlib import Path

import numpy as np
import torch
from torchvision.datasets import CIFAR100

from cl_lightning.data.images import ArrayImage
from cl_lightning.data.sources.source import Source, numbered
from cl_lightning.tasks.samples import Samples
from cl_lightning.utils.errors import blame

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def _samples(split: str, pixels: np.ndarray, labels: object) -> Samples:
    return numbered(split, torch.tensor(labels), [ArrayImage(pixels, row) for row in range(len(pixels))])


def read_cifar100(folder: Path, download: bool) -> Source:
    """Read CIFAR-100 as torchvision stores it. It checks the files' MD5 sums before it unpickles them."""
    what = "cannot download CIFAR-100 (--data.root takes a copy) to" if download else "cannot read CIFAR-100 in"
    with blame(f"{what} {folder}", OSError, RuntimeError):
        train, test = (CIFAR100(folder, train=is_train, download=download) for is_train in (True, False))
    return Source(
        train.classes, _samples("train", train.data, train.targets), _samples("test", test.data, test.targets)
    )


def read_digits() -> Source:
    """Read scikit-learn's 1,797 handwritten digits of 8 × 8 pixels, collected by E. Alpaydin and C. Kaynak."""
    from sklearn.datasets import load_digits  # takes a second, which other sources need not pay

    digits = load_digits()
    return Source(DIGITS, _samples("train", (digits.images * 255 / 16).round().astype(np.uint8), digits.target), None)
