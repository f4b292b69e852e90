"""What a data source hands to a backbone."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from PIL import UnidentifiedImageError
from PIL.Image import DecompressionBombError, Image
from torch import Tensor

from cl_lightning.errors import InputError

DECODING_FAULTS = (OSError, ValueError, SyntaxError, EOFError, DecompressionBombError)


class ImageRef(Protocol):
    """An image that is read only when asked for. Its `str` says where it is."""

    def content(self) -> bytes:
        """Return bytes that change whenever the picture does, without decoding it."""

    def open(self) -> Image:
        """Decode it, to upright RGB."""


def describe_fault(image: ImageRef, error: BaseException) -> str:
    return f"{image}: {'not an image' if isinstance(error, UnidentifiedImageError) else error}"


def refuse_unreadable(faults: list[str]) -> None:
    if faults:
        raise InputError("\n  ".join([f"Mend or remove the images that cannot be read ({len(faults)}):", *faults]))


class Inputs(Protocol):
    """Anything that turns a tensor of row numbers into a batch of model inputs. A tensor of features does."""

    def __getitem__(self, rows: Tensor, /) -> Tensor: ...


class Subset(NamedTuple):
    """Some `rows` of a split's `inputs`, and their labels."""

    inputs: Inputs
    rows: Tensor
    labels: Tensor


@dataclass(frozen=True)
class FeatureOrigin:
    """The encoder behind some features, and its features of the classes' prompts."""

    encoder: dict[str, str]
    texts: dict[str, Tensor]
    folder: Path | None = None  # where they were read from


@dataclass(frozen=True)
class Samples:
    """Labelled images, or their features. `ids` are hashes of their names, the same on every machine."""

    labels: Tensor
    ids: Tensor
    items: Sequence[ImageRef] | Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor) -> "Samples":
        """Select by row numbers or by a mask."""
        rows = torch.arange(len(self))[rows]
        items = self.items[rows] if isinstance(self.items, Tensor) else [self.items[row] for row in rows.tolist()]
        return Samples(self.labels[rows], self.ids[rows], items)

    def __add__(self, other: "Samples") -> "Samples":
        items: Sequence[ImageRef] | Tensor
        if isinstance(self.items, Tensor) and isinstance(other.items, Tensor):
            items = torch.cat([self.items, other.items])
        else:
            items = [*self.items, *other.items]
        return Samples(torch.cat([self.labels, other.labels]), torch.cat([self.ids, other.ids]), items)


def places_in_class(labels: Tensor, keys: Tensor) -> Tensor:
    """Return each row's place among those of its class, in the order of `keys`."""
    by_key, sizes = keys.argsort(stable=True), labels.bincount()
    return by_key[labels[by_key].argsort(stable=True)].argsort() - (sizes.cumsum(0) - sizes)[labels]
