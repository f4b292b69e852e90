"""A split's images, decoded when a batch needs them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from cl_lightning.tasks.samples import DECODING_FAULTS, ImageRef, describe_fault, refuse_unreadable
from cl_lightning.tasks.seeding import stable_hash
from cl_lightning.vim.augmentation import Transform

KEPT_PIXELS = 48 * 48  # an image this small stays in memory: it takes as little as a feature, and longer to open
CHUNK = 256


@dataclass(frozen=True)
class Pictures:
    """Turns rows into a batch: augmented if there is a `seed`, and else as for scoring."""

    images: Sequence[ImageRef | np.ndarray]
    transform: Transform
    seed: int | None = None

    def open(self, row: int) -> Image.Image:
        image = self.images[row]
        if isinstance(image, np.ndarray):
            return Image.fromarray(image)
        return image.open()

    def __getitem__(self, rows: Tensor) -> Tensor:
        seeds = None if self.seed is None else [stable_hash(self.seed, row) for row in rows.tolist()]
        return self.transform(map(self.open, rows.tolist()), seeds)


def checked(images: Sequence[ImageRef], show_progress: bool) -> list[ImageRef | np.ndarray]:
    """Decode every image once, so that a bad one stops the run before it trains."""
    faults: list[str] = []

    def check(image: ImageRef) -> ImageRef | np.ndarray:
        try:
            picture = image.open()
        except DECODING_FAULTS as error:
            faults.append(describe_fault(image, error))
            return image
        return np.asarray(picture) if picture.width * picture.height <= KEPT_PIXELS else image

    found: list[ImageRef | np.ndarray] = []
    bar = tqdm(desc="Checking images", total=len(images), delay=2, leave=False, disable=not show_progress)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool, bar:
        for start in range(0, len(images), CHUNK):
            # Threads help with large images. With small ones they only queue for the interpreter.
            is_small = not found or isinstance(found[-1], np.ndarray)
            found += (map if is_small else pool.map)(check, images[start : start + CHUNK])
            bar.update(len(found) - bar.n)
    refuse_unreadable(sorted(faults))
    return found
