"""Runs a network over many images, decoding some while it works on others."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import Dataset

from cl_lightning.data.checking import describe_fault
from cl_lightning.data.workers import MOST_WORKERS, can_fork, in_workers
from cl_lightning.tasks.samples import DECODING_FAULTS, ImageRef
from cl_lightning.utils.cores import lending

Pixels = Tensor | tuple[Tensor, ...]  # a tuple for several encoders side by side
Resize = Callable[[Image], Image]
PROBABILITIES = "probabilities"  # the name of a classifier's output


class Decoded(NamedTuple):
    rows: list[int]  # of the images that could be read
    pixels: Pixels  # (images, height, width, 3), 8 bits
    faults: list[str]  # one line for each of the others


class Encoded(NamedTuple):
    rows: list[int]
    outputs: dict[str, Tensor]
    faults: list[str]


def _opened(image: ImageRef, drafts: Sequence[int]) -> dict[int, Image]:
    """Decode an image once for all `drafts`, unless a smaller one could halve it again."""
    opened: dict[int, Image] = {}
    picture = None
    for draft in sorted(set(drafts), key=lambda draft: draft or math.inf, reverse=True):
        picture = opened[draft] = image.open(draft) if picture is None or min(picture.size) >= 2 * draft else picture
    return opened


@dataclass(frozen=True)
class DecodedBatches(Dataset[Decoded]):
    """Batches of resized images, filled up with black ones.

    Libraries choose how to add a product up by its shape. With one shape, an image's result is its own to the last bit.
    """

    images: Sequence[ImageRef]
    size: int
    resize: Resize | tuple[Resize, ...]  # with a tuple, each image is decoded once and resized in each way
    drafts: tuple[int, ...] = ()  # for each way, the side to which a large JPEG may be reduced as it is decoded

    def __len__(self) -> int:
        return math.ceil(len(self.images) / self.size)

    def rows(self, index: int) -> range:
        return range(len(self.images))[index * self.size : (index + 1) * self.size]

    def __getitem__(self, index: int) -> Decoded:
        rows, pictures, faults = [], [], []
        ways = self.resize if isinstance(self.resize, tuple) else (self.resize,)
        drafts = self.drafts or (0,) * len(ways)
        for row in self.rows(index):
            try:
                opened = _opened(self.images[row], drafts)
                pictures.append([np.asarray(resize(opened[x])) for resize, x in zip(ways, drafts, strict=True)])
                rows.append(row)
            except DECODING_FAULTS as error:
                faults.append(describe_fault(self.images[row], error))
        if not rows:
            return Decoded(rows, torch.empty(0), faults)
        padding = [[np.zeros_like(each) for each in pictures[0]]] * (self.size - len(rows))
        pixels = tuple(torch.from_numpy(np.stack(alike)) for alike in zip(*pictures, *padding, strict=True))
        return Decoded(rows, pixels if isinstance(self.resize, tuple) else pixels[0], faults)


Network = Callable[[Any], dict[str, Tensor]]  # from 8-bit `Pixels` (images, 3, height, width) to named outputs
Shortcut = Callable[[ImageRef], dict[str, Tensor] | None]  # to an image's outputs, without decoding it


def _channels_first(pixels: Pixels) -> Pixels:
    if isinstance(pixels, Tensor):
        return pixels.permute(0, 3, 1, 2)
    return tuple(each.permute(0, 3, 1, 2) for each in pixels)


@torch.no_grad()
def _encode(network: Network, batch: Decoded) -> Encoded:
    found = network(_channels_first(batch.pixels)) if batch.rows else {}
    return Encoded(batch.rows, {name: x[: len(batch.rows)].flatten(1) for name, x in found.items()}, batch.faults)


def _from_rows(outputs: dict[int, dict[str, Tensor]], faults: list[str]) -> Encoded:
    rows = sorted(outputs)
    return Encoded(rows, {name: torch.stack([outputs[row][name] for row in rows]) for name in outputs[rows[0]]}, faults)


def _in_threads[Result](
    work: Callable[[int], Result], count: int, pool: ThreadPoolExecutor, ahead: int
) -> Generator[Result]:
    """Yield `work(0)`, `work(1)` and so on, with at most `ahead` more under way. The pool ends with the generator."""
    begun: deque[Future[Result]] = deque()
    try:
        for index in range(count):
            begun.append(pool.submit(work, index))
            if len(begun) > ahead:
                yield begun.popleft().result()
        yield from (each.result() for each in begun)
    finally:
        pool.shutdown(cancel_futures=True)


def on_each_core(network: Network, batches: DecodedBatches, shortcut: Shortcut | None = None) -> Generator[Encoded]:
    """Each core decodes and encodes batches of its own, which beats sharing every matrix product.

    With fewer batches than cores, the integer back ends share a batch's tokens among the rest.
    """
    cores = torch.get_num_threads()
    pool = ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,))

    def work(index: int) -> Encoded:
        rows = batches.rows(index)
        known = {row: outputs for row in rows if shortcut and (outputs := shortcut(batches.images[row]))}
        if len(known) == len(rows):
            return _from_rows(known, [])
        with lending(pool, max(1, cores // len(batches))):
            batch = _encode(network, batches[index])
        if not known:
            return batch
        # Another device may have made the known outputs. They hold here too, so that no image depends on its batch.
        fresh = {row: {name: x[place] for name, x in batch.outputs.items()} for place, row in enumerate(batch.rows)}
        return _from_rows(fresh | known, batch.faults)

    try:
        yield from _in_threads(work, len(batches), pool, 4 * cores)
    finally:
        torch.set_num_threads(cores)


def _decoded(batches: DecodedBatches, device: torch.device) -> Iterable[Decoded]:
    """Decode in forked processes, or else in threads: a spawned process would take seconds to import PyTorch."""
    workers = 0 if device.type == "cpu" else min(torch.get_num_threads(), MOST_WORKERS, len(batches) // 2)
    if workers and not can_fork():
        return _in_threads(batches.__getitem__, len(batches), ThreadPoolExecutor(workers), 2 * workers)
    return in_workers(batches, workers, device)


def in_turn(network: Network, batches: DecodedBatches, device: torch.device) -> Generator[Encoded]:
    """Beside an accelerator, workers decode, and the device works on one batch while the caller has the last."""
    ready: list[Encoded] = []
    for batch in _decoded(batches, device):
        ready = [each._replace(outputs={name: x.cpu() for name, x in each.outputs.items()}) for each in ready]
        ready.append(_encode(network, batch))  # only queues the work
        if len(ready) > 1:
            yield ready.pop(0)
    yield from ready
