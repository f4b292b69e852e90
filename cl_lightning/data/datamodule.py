"""The task-sequencing DataModule."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch
from torch import Tensor

from cl_lightning.data.batches import loader
from cl_lightning.data.plan import DataPlan
from cl_lightning.tasks import Batch, TaskModule, loop
from cl_lightning.tasks.samples import Inputs, Samples, Subset

FEATURES_BATCH = 1024  # in scoring


class TaskDataModule(DataPlan):
    """Trains on the current task's images alone, and scores on all classes seen so far."""

    def load(self, prepare: Callable[[Samples], Inputs], stage: str) -> None:
        """Have the backbone turn the images that this stage needs into its inputs, and name all bad ones at once."""
        train, selection, scored, *_ = self.splits
        if stage != "fit":
            train, selection = train[:0], selection[:0]
        middle = len(train) + len(selection)
        self._parts = {
            "train": slice(len(train)),
            "selection": slice(len(train), middle),
            "scored": slice(middle, None),
        }
        self._samples = (train + selection + scored).keyed(self._module.ranks)
        self._inputs = prepare(self._samples)

    @property
    def _module(self) -> TaskModule:
        return cast(Any, self.trainer).lightning_module

    def _subset(self, part: str, labels: range) -> Subset:
        rows = torch.arange(len(self._samples))[self._parts[part]]
        rows = rows[(self._samples.labels[rows] >= labels.start) & (self._samples.labels[rows] < labels.stop)]
        return Subset(self._inputs, rows, self._samples.labels[rows])

    def _taught_in(self, task: int) -> range:
        """A task that is added to a finished model may bring more images of its classes."""
        return range(len(self.scenario.classes)) if self.known else self.scenario.labels(task)

    def task_labels(self, task: int) -> list[int]:
        """Return the labels that have training images in a task, in order."""
        return self.train.labels.unique().tolist() if self.known else [*self.scenario.labels(task)]

    def scenes(self, rows: Tensor) -> Tensor:
        """Return a number for each row of the inputs, which near-identical images of a class share."""
        return self._samples.scenes[rows]

    def class_counts(self) -> Tensor:
        """Count the training images of each class of the current task."""
        return self.task_images().labels.unique(return_counts=True)[1]

    def class_inputs(self) -> Iterator[Tensor]:
        """Yield all training inputs of each class of the current task in turn, the same on every rank."""
        inputs, rows, labels = self.task_images()
        return (inputs[rows[labels == label]] for label in labels.unique())

    def task_images(self, held_out: bool = False) -> Subset:
        """Return the current task's training images, or those that `selection_share` holds out of them."""
        return self._subset("selection" if held_out else "train", self._taught_in(self._module.task))

    def spare_images(self) -> Subset:
        """Return the images that were held out for want of a test split, for use once the last task is scored."""
        is_spare = self.scored_on == "held-out"
        return self._subset("scored", range(len(self.scenario.classes) * is_spare))

    def _coming_task(self) -> int:
        """Lightning may ask for either loader before the module has entered the epoch's task."""
        return self._module.schedule.task_of(loop.epoch_index(self._module.trainer))

    def train_dataloader(self) -> Iterable[Batch]:
        rows = self._subset("train", self._taught_in(self._coming_task())).rows
        rows = rows[torch.randperm(len(rows), generator=self._module.generator("shuffle"))]
        return self._batches(self._module.augmented(self._inputs), rows, self.batch_size)

    def val_dataloader(self) -> Iterable[Batch]:
        return self._scoring(self.scenario.labels(self._coming_task()).stop)

    def test_dataloader(self) -> Iterable[Batch]:
        return self._scoring(len(self.scenario.classes))

    def _scoring(self, classes: int) -> Iterable[Batch]:
        size = FEATURES_BATCH if isinstance(self._inputs, Tensor) else self.batch_size
        return self._batches(self._inputs, self._subset("scored", range(classes)).rows, size)

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        return Batch(batch.inputs.to(device), batch.labels.to(device), batch.share)  # quicker than the generic walk

    def _batches(self, inputs: Inputs, rows: Tensor, size: int) -> Iterable[Batch]:
        return loader(self._module.trainer, inputs, self._samples.labels, rows, size, self.workers)
