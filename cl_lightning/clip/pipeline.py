"""Runs a tower over many images, decoding some while it encodes others."""

import math
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from open_clip.transform import PreprocessCfg, image_transform_v2
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import Compose

from cl_lightning.clip.tower import Tower
from cl_lightning.tasks.samples import DECODING_FAULTS, ImageRef, describe_fault

CPU_BATCH = 4
ACCELERATOR_BATCH = 128
MOST_DECODERS = 16


class Decoded(NamedTuple):
    rows: list[int]  # of the images that could be read
    pixels: Tensor  # (images, height, width, 3), 8 bits
    faults: list[str]  # one line for each of the others


class Encoded(NamedTuple):
    rows: list[int]
    outputs: dict[str, Tensor]
    faults: list[str]


class DecodedBatches(Dataset[Decoded]):
    """Batches of images, resized and cropped as the model wants them. The tower normalises them on its device."""

    def __init__(self, images: Sequence[ImageRef], size: int, preprocessing: dict) -> None:
        self.images, self.size = images, size
        self.resize = Compose(image_transform_v2(PreprocessCfg(**preprocessing), is_train=False).transforms[:-2])

    def __len__(self) -> int:
        return math.ceil(len(self.images) / self.size)

    def __getitem__(self, index: int) -> Decoded:
        rows, pictures, faults = [], [], []
        for row in range(len(self.images))[index * self.size : (index + 1) * self.size]:
            try:
                pictures.append(self.resize(self.images[row].open()))
                rows.append(row)
            except DECODING_FAULTS as error:
                faults.append(describe_fault(self.images[row], error))
        return Decoded(rows, torch.from_numpy(np.stack(pictures)) if rows else torch.empty(0), faults)


def _encode(tower: Tower, batch: Decoded, outputs: Sequence[str]) -> Encoded:
    found = tower(batch.pixels.permute(0, 3, 1, 2), outputs) if batch.rows else {}
    return Encoded(batch.rows, {name: values.flatten(1) for name, values in found.items()}, batch.faults)


def _on_cpu(tower: Tower, images: Sequence[ImageRef], outputs: Sequence[str]) -> Generator[Encoded, None, None]:
    """Each core decodes and encodes batches of its own, which beats sharing every matrix product."""
    cores = torch.get_num_threads()
    batches = DecodedBatches(images, min(CPU_BATCH, math.ceil(len(images) / cores)), tower.preprocessing)
    workers = min(cores, len(batches))
    pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(cores // workers,))
    try:
        yield from pool.map(lambda index: _encode(tower, batches[index], outputs), range(len(batches)))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)


def _on_accelerator(tower: Tower, images: Sequence[ImageRef], outputs: Sequence[str]) -> Generator[Encoded, None, None]:
    """Processes decode, since threads would wait on each other's Python. The device works while the caller stores."""
    batches = DecodedBatches(images, ACCELERATOR_BATCH, tower.preprocessing)
    workers = min(torch.get_num_threads(), MOST_DECODERS, len(batches) // 2)
    ready: list[Encoded] = []
    for batch in DataLoader(batches, batch_size=None, num_workers=workers, pin_memory=tower.device.type == "cuda"):
        ready = [each._replace(outputs={name: x.cpu() for name, x in each.outputs.items()}) for each in ready]
        ready.append(_encode(tower, batch, outputs))  # only queues the work
        if len(ready) > 1:
            yield ready.pop(0)
    yield from ready


def encode_batches(tower: Tower, images: Sequence[ImageRef], outputs: Sequence[str]) -> Generator[Encoded, None, None]:
    """Yield the images' outputs batch by batch, in order."""
    return (_on_cpu if tower.device.type == "cpu" else _on_accelerator)(tower, images, outputs)
