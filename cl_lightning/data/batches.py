"""The batches of one epoch."""

from collections.abc import Iterable, Iterator

import torch
from lightning import Trainer
from lightning.pytorch.utilities import suggested_max_num_workers
from torch import Tensor

from cl_lightning.data.workers import MOST_WORKERS, can_fork, in_workers
from cl_lightning.tasks import Batch
from cl_lightning.tasks.samples import Inputs

IMAGES_PER_SPAWN = 1000  # workers start anew in each epoch, and one that is not forked takes seconds to import PyTorch


class Batches:
    """Indexes whole batches out of `inputs`, in the order of `rows`, and keeps one rank's part of each.

    All ranks get the same number of batches, and no row is repeated to even them out. Rows that are equally far
    from a batch's two ends go to one rank, since Mixup pairs them.
    """

    def __init__(self, inputs: Inputs, labels: Tensor, rows: Tensor, size: int, rank: int = 0, ranks: int = 1) -> None:
        self.inputs, self.labels, self.rank, self.ranks = inputs, labels, rank, ranks
        self.rows = rows.split(size)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Batch:
        mine = rows = self.rows[index]
        if self.ranks > 1:
            places = torch.arange(len(rows))
            mine = rows[places.minimum(places.flip(0)) % self.ranks == self.rank]
        return Batch(self.inputs[mine], self.labels[mine], len(rows) / self.ranks)

    def __iter__(self) -> Iterator[Batch]:
        return map(self.__getitem__, range(len(self)))


def _default_workers(trainer: Trainer, images: int) -> int:
    if trainer.strategy.root_device.type == "cpu":
        return 0
    most = min(suggested_max_num_workers(trainer.num_devices), MOST_WORKERS)
    return most if can_fork() else min(most, images // IMAGES_PER_SPAWN)


def loader(
    trainer: Trainer, inputs: Inputs, labels: Tensor, rows: Tensor, size: int, workers: int | None
) -> Iterable[Batch]:
    """Return this rank's batches, which `workers` make where they are images."""
    batches = Batches(inputs, labels, rows, size, trainer.global_rank, trainer.world_size)
    if workers is None:
        workers = _default_workers(trainer, len(rows) // trainer.world_size)
    if isinstance(inputs, Tensor) or not workers:
        return batches
    return in_workers(batches, min(workers, len(batches)), trainer.strategy.root_device)
