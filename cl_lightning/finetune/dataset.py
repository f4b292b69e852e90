"""A split's images, decoded when a batch needs them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image
from torch import Tensor

from cl_lightning.data.checking import check_each
from cl_lightning.data.spool import spooled
from cl_lightning.finetune.augmentation import Transform
from cl_lightning.tasks.distributed import ALONE, Ranks
from cl_lightning.tasks.samples import DECODING_FAULTS, ImageRef
from cl_lightning.utils.errors import blame
from cl_lightning.utils.seeding import stable_hash

KEPT_PIXELS = 48 * 48  # an image this small stays in memory: it takes as little as a feature, and longer to open


@dataclass(frozen=True)
class ImageDataset:
    """Turns rows into a batch: augmented if there is a `seed`, and else as for scoring."""

    images: Sequence[ImageRef | np.ndarray]
    transform: Transform
    seed: int | None = None
    origins: Sequence[int] = ()  # in a subset, each image's row in the whole dataset, which seeds its augmentation
    _cut: dict[int, np.ndarray] = field(default_factory=dict, init=False, repr=False)

    def _origins(self, rows: list[int]) -> list[int]:
        return [self.origins[row] for row in rows] if self.origins else rows

    def subset(self, rows: Tensor) -> ImageDataset:
        """Return these rows alone, numbered from 0 and quick to read in any order. Each is augmented as it is here."""
        numbers = rows.tolist()
        return replace(self, images=spooled([self.images[row] for row in numbers]), origins=self._origins(numbers))

    def open(self, row: int) -> Image.Image:
        image = self.images[row]
        if isinstance(image, np.ndarray):
            return Image.fromarray(image)
        with blame(f"cannot read {image} any more", *DECODING_FAULTS):
            return image.open()

    def _for_scoring(self, row: int) -> np.ndarray:
        """An image is scored after every task, so for a small network it is cut once."""
        if (pixels := self._cut.get(row)) is None:
            pixels = np.asarray(self.transform.cut(self.open(row)))
            if self.transform.size**2 <= KEPT_PIXELS:
                self._cut[row] = pixels
        return pixels

    def __getitem__(self, rows: Tensor) -> Tensor:
        numbers = rows.tolist()
        if self.seed is None:
            return self.transform.stacked([*map(self._for_scoring, numbers)])
        seeds = [stable_hash(self.seed, row) for row in self._origins(numbers)]
        return self.transform.augmented(map(self.open, numbers), seeds)


def checked(images: Sequence[ImageRef], ranks: Ranks = ALONE) -> list[ImageRef | np.ndarray]:
    """Decode every image once, so that a bad one stops the run before it trains."""

    def small(image: Image.Image) -> np.ndarray | None:
        return np.asarray(image) if image.width * image.height <= KEPT_PIXELS else None

    kept = ranks.all_gather_list(check_each(images[ranks.mine], ranks, small))
    return [image if pixels is None else pixels for image, pixels in zip(images, kept, strict=True)]
