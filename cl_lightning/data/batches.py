"""The batches of one epoch."""

from collections.abc import Iterable, Iterator
from typing import Any, cast

import torch
from lightning import Trainer
from lightning.pytorch.utilities import suggested_max_num_workers
from torch import Tensor
from torch.utils.data import DataLoader

from cl_lightning.tasks import Batch
from cl_lightning.tasks.samples import Inputs

MOST_WORKERS = 16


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


def loader(
    trainer: Trainer, inputs: Inputs, labels: Tensor, rows: Tensor, size: int, workers: int | None
) -> Iterable[Batch]:
    """Return this rank's batches, which `workers` make where they are images."""
    batches = Batches(inputs, labels, rows, size, trainer.global_rank, trainer.world_size)
    device = trainer.strategy.root_device
    if workers is None:
        workers = 0 if device.type == "cpu" else min(suggested_max_num_workers(trainer.num_devices), MOST_WORKERS)
    if isinstance(inputs, Tensor) or not workers:
        return batches
    return DataLoader(cast(Any, batches), batch_size=None, num_workers=workers, pin_memory=device.type == "cuda")
