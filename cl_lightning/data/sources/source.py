"""What every source returns."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from cl_lightning.tasks.samples import FeatureOrigin, Samples
from cl_lightning.utils.seeding import stable_hash

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation", "eval", "dev")  # the first that has labels is scored


@dataclass(frozen=True)
class Source:
    """A data set as it is stored. Labels index `classes`. An unsplit one has everything in `train`."""

    classes: list[str]
    train: Samples
    test: Samples | None
    origin: FeatureOrigin | None = None

    def select(self, labels: Sequence[int | None], names: Sequence[str]) -> Source:
        """Keep the classes with these labels, numbered in this order and called by `names`. None has no images."""
        place = {label: index for index, label in enumerate(labels)}
        new_label = torch.tensor([place.get(label, -1) for label in range(len(self.classes))], dtype=torch.long)

        def renumber(samples: Samples) -> Samples:
            samples = replace(samples, labels=new_label[samples.labels])
            return samples if (new_label >= 0).all() else samples[samples.labels >= 0]

        test = None if self.test is None else renumber(self.test)
        return Source(list(names), renumber(self.train), test, self.origin)


def split_named_in(name: str) -> str | None:
    """Return `train` or one of `TEST_NAMES`, if a word of `name` says so.

    >>> [split_named_in(name) for name in ("seg_test", "val-0.parquet", "TrainImages", "testset", "trainers")]
    ['test', 'val', 'train', 'test', None]
    """
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    words = [re.sub("(data|dataset|set|split|images?|imgs?|files)$", "", word) for word in words]
    words = [word for word in words if word in TRAIN_NAMES + TEST_NAMES]
    return None if not words else "train" if words[-1] in TRAIN_NAMES else words[-1]


def canonical(name: str) -> str:
    """Spell accents one way: macOS and Linux store the same name differently."""
    return unicodedata.normalize("NFC", name)


def ids_of(names: Iterable[str]) -> Tensor:
    return torch.tensor([stable_hash(canonical(name)) for name in names], dtype=torch.long)


def numbered(split: str, labels: Tensor, items: Sequence[Any]) -> Samples:
    """Make samples of rows that have no names but their positions."""
    return Samples(labels.long(), ids_of(f"{split}/{row}" for row in range(len(labels))), items)
