"""What a data source hands to a backbone."""

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from PIL import UnidentifiedImageError
from PIL.Image import DecompressionBombError, Image
from torch import Tensor
from tqdm.contrib.concurrent import thread_map

from cl_lightning.errors import InputError

DECODING_FAULTS = (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error, DecompressionBombError)
UNREADABLE = b""  # in place of a content key
CHECKED_AT_ONCE = 32
CHECK_BAR: dict[str, Any] = {"unit": " images", "unit_scale": CHECKED_AT_ONCE, "delay": 2, "leave": False}


class ImageRef(Protocol):
    """An image that is read only when asked for. Its `str` says where it is."""

    def content(self) -> bytes:
        """Return bytes that change whenever the picture does, without decoding it."""

    def open(self, draft: bool = False) -> Image:
        """Decode it, to upright RGB. A `draft` may be smaller, where that is quicker."""


def content_key(image: ImageRef) -> bytes:
    try:
        return hashlib.sha256(image.content()).digest()
    except OSError:
        return UNREADABLE


def describe_fault(image: ImageRef, error: BaseException) -> str:
    return f"{image}: {'not an image' if isinstance(error, UnidentifiedImageError) else error}"


def refuse_unreadable(faults: list[str]) -> None:
    if faults:
        raise InputError("\n  ".join([f"Mend or remove the images that cannot be read ({len(faults)}):", *faults]))


def check_each(images: Sequence[ImageRef]) -> None:
    """Decode all images, so that bad ones stop a run before its long work."""

    def faults(start: int) -> list[str]:
        found = []
        for image in images[start : start + CHECKED_AT_ONCE]:
            try:
                image.open(draft=True)
            except DECODING_FAULTS as error:
                found.append(describe_fault(image, error))
        return found

    starts = range(0, len(images), CHECKED_AT_ONCE)
    parts = thread_map(faults, starts, max_workers=torch.get_num_threads(), desc="Checking images", **CHECK_BAR)
    refuse_unreadable(sorted(fault for part in parts for fault in part))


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
    widths: dict[str, int] = field(default_factory=dict)  # of the encoder's outputs that lie side by side there
    depth: int = 0  # of the image tower, if any of those outputs are from inside it


@dataclass(frozen=True)
class Samples:
    """Labelled images, or their features. `ids` are hashes of their names, the same on every machine."""

    labels: Tensor
    ids: Tensor
    items: Sequence[ImageRef] | Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> "Samples":
        """Select by row numbers or by a mask, or without a copy by a slice."""
        if isinstance(rows, slice):
            return Samples(self.labels[rows], self.ids[rows], self.items[rows])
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
