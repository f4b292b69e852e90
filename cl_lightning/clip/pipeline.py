"""Runs a tower over many images, decoding some while it encodes others."""

import math
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from open_clip.transform import PreprocessCfg, image_transform_v2
from PIL import Image
from torch import Tensor
from torchvision.transforms import Compose

from cl_lightning.clip.tower import Tower
from cl_lightning.tasks.samples import ImageRef

CPU_BATCH = 8  # small enough for a core's cache
ACCELERATOR_BATCH = 128
DECODING_FAULTS = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)


class Encoded(NamedTuple):
    rows: list[int]  # of the images that could be read
    outputs: dict[str, Tensor]
    faults: list[str]  # one line for each of the others


def describe_fault(image: ImageRef, error: BaseException) -> str:
    return f"{image}: {'not an image' if isinstance(error, Image.UnidentifiedImageError) else error}"


def encode_batches(tower: Tower, images: Sequence[ImageRef], outputs: Sequence[str]) -> Generator[Encoded, None, None]:
    """Yield the images' outputs batch by batch, in order.

    One thread a core decodes a batch and then encodes it. On the CPU each encodes on its own core, which beats
    sharing every matrix product. On an accelerator they take turns.
    """
    on_cpu, cores = tower.device.type == "cpu", torch.get_num_threads()
    size = min(CPU_BATCH if on_cpu else ACCELERATOR_BATCH, math.ceil(len(images) / cores))
    batches = [range(start, min(start + size, len(images))) for start in range(0, len(images), size)]
    turn: AbstractContextManager = nullcontext() if on_cpu else threading.Lock()
    # The tower does the last two steps, to float and normalisation, on its device.
    resize = Compose(image_transform_v2(PreprocessCfg(**tower.preprocessing), is_train=False).transforms[:-2])

    def encode(batch: range) -> Encoded:
        rows, pictures, faults = [], [], []
        for row in batch:
            try:
                pictures.append(np.asarray(resize(images[row].open())))
                rows.append(row)
            except DECODING_FAULTS as error:
                faults.append(describe_fault(images[row], error))
        if not rows:
            return Encoded(rows, {}, faults)
        pixels = torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2)
        with turn:
            found = tower(pixels, outputs)
        return Encoded(rows, {name: values.flatten(1).cpu() for name, values in found.items()}, faults)

    workers = min(cores, len(batches))
    pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(cores // workers,))
    try:
        yield from pool.map(encode, batches)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)
