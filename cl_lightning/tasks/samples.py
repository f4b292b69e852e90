"""What a data source hands to a backbone."""

import hashlib
import os
import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import torch
from PIL.Image import DecompressionBombError, Image
from torch import Tensor
from tqdm import tqdm

from cl_lightning.tasks.distributed import ALONE, Ranks

DECODING_FAULTS = (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error, DecompressionBombError)
Framing = Literal["whole", "crop"]  # the latter is each network's own centre crop
UNREADABLE = b""  # in place of a content key
CLOCK_TICK = 2  # seconds, on the coarsest file system. A file that is younger could change again and keep its times.


class ImageRef(Protocol):
    """An image that is read only when asked for. Its `str` says where it is."""

    def content(self) -> bytes:
        """Return bytes that change whenever the picture does, without decoding it."""

    def open(self, draft: int = 0) -> Image:
        """Decode it, to upright RGB. Where that is quicker, it may be reduced until a side is `draft` pixels."""


@dataclass(frozen=True, slots=True, eq=False)
class OnDisk:
    """An `ImageRef` in a file. It is hashed again only if the file's place, size or times have changed."""

    _hashed: tuple[int, bytes] | None = field(default=None, init=False, compare=False, repr=False)

    def content(self) -> bytes:
        raise NotImplementedError

    def status(self) -> os.stat_result:
        raise NotImplementedError

    def key(self) -> bytes:
        status = self.status()
        stamp = hash((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        if self._hashed and self._hashed[0] == stamp:
            return self._hashed[1]
        is_settled = time.time() - max(status.st_mtime, status.st_ctime) > CLOCK_TICK
        key = hashlib.sha256(self.content()).digest()
        object.__setattr__(self, "_hashed", (stamp, key) if is_settled else None)
        return key


def content_key(image: ImageRef) -> bytes:
    try:
        return image.key() if isinstance(image, OnDisk) else hashlib.sha256(image.content()).digest()
    except OSError:
        return UNREADABLE


def content_keys(images: Sequence[ImageRef], ranks: Ranks = ALONE) -> list[bytes]:
    """Each rank reads its share of the images."""
    mine = tqdm(images[ranks.mine], desc="Reading", unit=" images", delay=3, leave=False)
    return ranks.all_gather_list([content_key(image) for image in mine])


class Inputs(Protocol):
    """Anything that turns a tensor of row numbers into a batch of model inputs. A tensor of features does."""

    def __getitem__(self, rows: Tensor, /) -> Tensor: ...


class Subset(NamedTuple):
    """Some `rows` of a split's `inputs`, and their labels."""

    inputs: Inputs
    rows: Tensor
    labels: Tensor


class Layers(NamedTuple):
    """An encoder's inner outputs: `{prefix}{kind}_{n}` for each of the `kinds`, and n from 1 to `depth`."""

    prefix: str  # "" for the first of several encoders side by side, then "2.", "3." and so on
    depth: int
    kinds: tuple[str, ...]


KINDS = ("class", "patches", "mean", "centre")  # of a ViT with a class token
NO_LAYERS = (Layers("", 0, ()),)


@dataclass(frozen=True)
class FeatureOrigin:
    """The encoder behind some features, and its features of the classes' prompts."""

    encoder: dict[str, str]
    texts: dict[str, Tensor]
    folder: Path | None = None  # where they were read from
    widths: dict[str, int] = field(default_factory=dict)  # of the encoder's outputs that lie side by side there
    layers: Sequence[Layers] = NO_LAYERS  # of each encoder side by side
    version: int = 1  # of the encoding


@dataclass(frozen=True)
class Samples:
    """Labelled images. `ids` are hashes of their names, the same on every machine.

    An item is an `ImageRef`, or stands for an image's features: then its `content` is their float32 bytes.
    """

    labels: Tensor
    ids: Tensor
    items: Sequence[Any]
    keys: Sequence[bytes] = ()  # of the items' contents, once `keyed` has read them
    # Near-identical images share their lowest id here. By default, each image is a scene of its own.
    scenes: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.long))

    def __post_init__(self) -> None:
        if len(self.scenes) != len(self.ids):
            object.__setattr__(self, "scenes", self.ids)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> Samples:
        """Select by row numbers, a mask or a slice."""
        if isinstance(rows, slice):
            items, keys = self.items[rows], self.keys[rows]
        else:
            numbers = torch.arange(len(self))[rows].tolist()
            items, keys = ([each[row] for row in numbers] if each else [] for each in (self.items, self.keys))
        return Samples(self.labels[rows], self.ids[rows], items, keys, self.scenes[rows])

    def __add__(self, other: Samples) -> Samples:
        items, keys = [*self.items, *other.items], [*self.keys, *other.keys]
        labels, ids = torch.cat([self.labels, other.labels]), torch.cat([self.ids, other.ids])
        scenes = torch.cat([self.scenes, other.scenes])
        return Samples(labels, ids, items, keys if len(keys) == len(items) else (), scenes)

    def keyed(self, ranks: Ranks = ALONE) -> Samples:
        """Read the items' keys, unless they are there. Either way, all ranks must have listed the same images."""
        ranks.demand_same("images", hashlib.sha256((self.ids ^ self.labels).numpy().tobytes()).digest())
        return self if self.keys else replace(self, keys=content_keys(self.items, ranks))

    def features(self) -> Tensor:
        """Read items that stand for features."""
        content = bytearray().join(item.content() for item in self.items)
        return torch.frombuffer(content, dtype=torch.float32).view(len(self), -1)


def places_in_class(labels: Tensor, keys: Tensor) -> Tensor:
    """Return each row's place among those of its class, in the order of `keys`."""
    by_key, sizes = keys.argsort(stable=True), labels.bincount()
    return by_key[labels[by_key].argsort(stable=True)].argsort() - (sizes.cumsum(0) - sizes)[labels]
