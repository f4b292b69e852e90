"""Runs a network over many images, decoding some while it works on others."""

import math
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from cl_lightning.tasks.checking import describe_fault
from cl_lightning.tasks.samples import DECODING_FAULTS, ImageRef

MOST_DECODERS = 16
PROBABILITIES = "probabilities"  # the name of a classifier's output


class Decoded(NamedTuple):
    rows: list[int]  # of the images that could be read
    pixels: Tensor  # (images, height, width, 3), 8 bits
    faults: list[str]  # one line for each of the others


class Encoded(NamedTuple):
    rows: list[int]
    outputs: dict[str, Tensor]
    faults: list[str]


@dataclass(frozen=True)
class DecodedBatches(Dataset[Decoded]):
    """Batches of resized images, filled up with black ones.

    Libraries choose how to add a product up by its shape. With one shape, an image's result is its own to the last bit.
    """

    images: Sequence[ImageRef]
    size: int
    resize: Callable[[Image], Image]

    def __len__(self) -> int:
        return math.ceil(len(self.images) / self.size)

    def __getitem__(self, index: int) -> Decoded:
        rows, pictures, faults = [], [], []
        for row in range(len(self.images))[index * self.size : (index + 1) * self.size]:
            try:
                pictures.append(np.asarray(self.resize(self.images[row].open())))
                rows.append(row)
            except DECODING_FAULTS as error:
                faults.append(describe_fault(self.images[row], error))
        if not rows:
            return Decoded(rows, torch.empty(0), faults)
        padding = [np.zeros_like(pictures[0])] * (self.size - len(rows))
        return Decoded(rows, torch.from_numpy(np.stack(pictures + padding)), faults)


Network = Callable[[Tensor], dict[str, Tensor]]  # from 8-bit pixels (images, 3, height, width) to named outputs


@torch.no_grad()
def _encode(network: Network, batch: Decoded) -> Encoded:
    found = network(batch.pixels.permute(0, 3, 1, 2)) if batch.rows else {}
    return Encoded(batch.rows, {name: x[: len(batch.rows)].flatten(1) for name, x in found.items()}, batch.faults)


def on_each_core(network: Network, batches: DecodedBatches) -> Generator[Encoded, None, None]:
    """Each core decodes and encodes batches of its own, which beats sharing every matrix product."""
    cores = torch.get_num_threads()
    pool = ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,))
    begun: deque[Future[Encoded]] = deque()
    try:
        for index in range(len(batches)):
            begun.append(pool.submit(lambda index: _encode(network, batches[index]), index))
            if len(begun) > 4 * cores:
                yield begun.popleft().result()
        yield from (each.result() for each in begun)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)


def in_turn(network: Network, batches: DecodedBatches, device: torch.device) -> Generator[Encoded, None, None]:
    """Beside an accelerator, processes decode, and the device works on one batch while the caller has the last."""
    workers = 0 if device.type == "cpu" else min(torch.get_num_threads(), MOST_DECODERS, len(batches) // 2)
    ready: list[Encoded] = []
    for batch in DataLoader(batches, batch_size=None, num_workers=workers, pin_memory=device.type == "cuda"):
        ready = [each._replace(outputs={name: x.cpu() for name, x in each.outputs.items()}) for each in ready]
        ready.append(_encode(network, batch))  # only queues the work
        if len(ready) > 1:
            yield ready.pop(0)
    yield from ready
