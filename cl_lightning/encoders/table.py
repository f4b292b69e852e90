"""All images' features in one matrix: from the cache, from the tower, and from the other ranks."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from tqdm import tqdm

from cl_lightning.data.cache import FeatureCache
from cl_lightning.data.checking import check_each, refuse_unreadable
from cl_lightning.data.images import BytesImage, FileImage
from cl_lightning.data.pipeline import Encoded
from cl_lightning.encoders.tower import Tower
from cl_lightning.tasks.distributed import Ranks
from cl_lightning.tasks.samples import UNREADABLE, ImageRef, content_key
from cl_lightning.utils.errors import InputError
from cl_lightning.utils.tables import empty_table


@dataclass(frozen=True, slots=True)
class _Unchanged:
    """Hours may pass between hashing an image and encoding it. A new picture must not be cached under the old key."""

    image: ImageRef
    key: bytes

    def __str__(self) -> str:
        return f"{self.image}"

    def content(self) -> bytes:
        return self.image.content()

    def open(self, draft: int = 0) -> Image:
        picture = self.image.open(draft)
        if content_key(self.image) != self.key:
            raise ValueError("it has changed since the run began")
        return picture


def columns(table: Tensor, widths: dict[str, int]) -> dict[str, Tensor]:
    return dict(zip(widths, table.split(list(widths.values()), dim=1), strict=True))


def cached_outputs(image: ImageRef, caches: dict[str, FeatureCache]) -> dict[str, Tensor] | None:
    """Return the outputs if all are cached. Pixels in memory are slow to hash, and a pipe can be read only once."""
    with suppress(OSError, InputError, KeyError):  # a cache that cannot be read, or an image that is not in it
        has_bytes = isinstance(image, BytesImage) or (isinstance(image, FileImage) and Path(image.path).is_file())
        if has_bytes and all(cache.path.exists() for cache in caches.values()):  # reading would create them
            key = content_key(image)
            return {name: torch.tensor(dict(cache.read([key]))[key]) for name, cache in caches.items()}
    return None


def _encode(tower: Tower, images: Sequence[_Unchanged], caches: dict[str, FeatureCache]) -> Iterator[Encoded]:
    """Yield the outputs, on the CPU, as they go into the caches."""
    batches = tower.run_over(images, partial(tower, outputs=list(caches)))
    with tqdm(desc="Encoding", total=len(images), unit=" images", mininterval=1) as bar, ExitStack() as stack:
        stack.callback(batches.close)
        for cache in caches.values():
            stack.enter_context(cache)
        for batch in batches:
            outputs = {name: vectors.cpu() for name, vectors in batch.outputs.items()}
            for name, vectors in outputs.items():
                if not np.isfinite(vectors.numpy()).all():  # on one thread: the decoders have the cores
                    raise InputError("The encoder's output is not finite. Try --model.encoder.precision float32.")
                caches[name].put([images[row].key for row in batch.rows], vectors)
            bar.update(len(batch.rows) + len(batch.faults))
            yield batch._replace(outputs=outputs)


def feature_table(
    images: Sequence[ImageRef],
    keys: Sequence[bytes],
    caches: dict[str, FeatureCache],
    tower: Callable[[], Tower],
    ranks: Ranks,
    are_checked: bool,
) -> tuple[Tensor, dict[str, int]]:
    """Return the outputs that `caches` name side by side, and their widths. A warm cache needs no `tower`."""
    widths = {name: cache.width() for name, cache in caches.items()}
    widths = widths if all(widths.values()) else tower().widths(list(caches))
    table = empty_table(len(images), sum(widths.values()))
    parts = {name: part.numpy() for name, part in columns(table, widths).items()}
    rows: dict[bytes, list[int]] = {}
    for row in range(len(images))[ranks.mine]:
        rows.setdefault(keys[row], []).append(row)
    hits = Counter[bytes]()
    for name, cache in caches.items():
        for key, vector in cache.read(rows):
            parts[name][rows[key]] = vector
            hits[key] += 1
    missing = [key for key in rows if hits[key] < len(caches)]
    if not are_checked:
        is_worth_it = ranks.device.type == "cpu" or UNREADABLE in keys  # an accelerator encodes them about as soon
        check_each([images[row] for key in missing for row in rows[key] if is_worth_it], ranks)
    pending, faults = [_Unchanged(images[rows[key][0]], key) for key in missing], []
    for batch in _encode(tower(), pending, caches) if pending else ():
        faults += batch.faults
        for name, vectors in batch.outputs.items():
            for place, vector in zip(batch.rows, vectors.numpy(), strict=True):
                parts[name][rows[missing[place]]] = vector
    refuse_unreadable(faults, ranks)
    ranks.all_gather_into(table)
    return table, widths
