"""What ER, LUCIR and X-DER share: a memory of old images."""

from typing import ClassVar, cast

import numpy as np
import torch
from lightning import LightningModule, Trainer
from PIL import Image, ImageOps
from torch import Tensor

from cl_lightning.finetune import FineTuneModule
from cl_lightning.finetune.dataset import ImageDataset
from cl_lightning.tasks import Batch, Mechanism
from cl_lightning.tasks.samples import places_in_class


def balanced(labels: Tensor, size: int) -> Tensor:
    """Return the rows, in order, of each class's first images: `size` in all, as evenly as the classes allow."""
    return places_in_class(labels, torch.arange(len(labels))).argsort(stable=True)[:size].sort().values


class Rehearsal(Mechanism[FineTuneModule]):
    """Keeps up to `size` images, not augmented and no larger than the network needs. They go into the checkpoint."""

    saved: ClassVar[tuple[str, ...]] = ("images", "labels")

    def __init__(self, size: int) -> None:
        self.size = int(size)
        self.images: list[Tensor] = []
        self.labels = torch.empty(0, dtype=torch.long)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._note_images()  # and leave them on the CPU

    def _note_images(self) -> None:
        self._arrays, self.exemplars = [image.numpy() for image in self.images], len(self.images)

    def keep(self, module: FineTuneModule, old: Tensor, new: Tensor) -> None:
        """Keep these places of the memory, and then these of the current task's images."""
        inputs, rows, labels = module.data.task_images()
        side, self.images = module.transform.side, [self.images[place] for place in old.tolist()]
        for image in map(cast(ImageDataset, inputs).open, rows[new].tolist()):
            small = ImageOps.cover(image, (side, side), Image.Resampling.BICUBIC) if min(image.size) > side else image
            self.images.append(torch.from_numpy(np.array(small)))
        self.labels = torch.cat([self.labels[old], labels[new]])
        self._note_images()

    def keep_balanced(self, module: FineTuneModule, ranked: Tensor) -> tuple[Tensor, Tensor]:
        """Give all classes equal room. `ranked` lists the task's images, best first. Return what `keep` was given."""
        places = balanced(torch.cat([self.labels, module.data.task_images().labels[ranked]]), self.size)
        old, new = places[places < len(self.labels)], ranked[places[places >= len(self.labels)] - len(self.labels)]
        self.keep(module, old, new)
        return old, new

    def draw(self, module: FineTuneModule, count: int, *purpose: object) -> Tensor:
        """Return up to `count` different places of the memory, the same on all ranks."""
        return torch.randperm(len(self.images), generator=module.generator("memory", *purpose))[:count]

    def dataset(self, module: FineTuneModule) -> ImageDataset:
        return ImageDataset(self._arrays, module.transform)

    def batch(self, module: FineTuneModule, places: Tensor, batch_index: int) -> Batch | None:
        """Return this rank's part of these exemplars, augmented."""
        if not len(places):
            return None
        mine, labels, share, _ = module.shard(places, self.labels[places])
        inputs = module.augmented(self.dataset(module), "memory", batch_index)[mine]
        return Batch(inputs.to(module.device), labels.to(module.device), share)
