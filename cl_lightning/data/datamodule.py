"""The task-sequencing DataModule."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, cast

import torch
from jsonargparse.typing import NonNegativeInt, OpenUnitInterval, PositiveInt
from lightning import LightningDataModule
from lightning.pytorch.utilities import suggested_max_num_workers
from torch import Tensor
from torch.utils.data import DataLoader

from cl_lightning.benchmarks import BenchmarkName
from cl_lightning.data.batches import Batches
from cl_lightning.data.classes import Benchmark, learning_order
from cl_lightning.data.roots import read_source
from cl_lightning.data.source import Source
from cl_lightning.data.splits import cap, hold_out, split_by_list, split_hash
from cl_lightning.errors import InputError, some
from cl_lightning.tasks import Batch, Scenario, TaskModule, loop
from cl_lightning.tasks.samples import Inputs, Samples, Subset
from cl_lightning.tasks.scenario import task_sizes

FEATURES_BATCH = 1024  # in scoring
MOST_WORKERS = 16


class TaskDataModule(LightningDataModule):
    """Trains on the current task's images alone, and scores on all classes seen so far.

    Args:
        root: A folder of class folders, Parquet files or features. CIFAR-100 and the digits need none.
        benchmark: Picks the classes, their names and their usual order. With null, all classes are learnt.
        base_classes: Classes in the first task. With 0, it is as large as the others.
        increment: Classes in each further task. The last task takes what is left.
        class_order: A list of class names or indices, a seed to shuffle by, or `natural`. With null, the
            benchmark's order if there is one, else `natural`.
        batch_size: Images in a step, over all ranks together.
        images_per_class: A cap on each split, for quick runs.
        test_share: The share of each class that is held out for scoring where the data has no test split.
        split_file: A list of training and test images, to use in place of any other split.
        validation_share: Hold out this share of each class's training images, and score on them in place of the
            test images. Choose settings this way.
        selection_share: Hold out this share of each class's remaining training images, to choose a task's best epoch.
        workers: Processes of each rank that decode and augment images. With null, none where the CPU also trains, and
            else one a core, up to 16.
    """

    def __init__(
        self,
        root: Path | None = None,
        benchmark: BenchmarkName | None = None,
        base_classes: NonNegativeInt = 0,
        increment: PositiveInt = 10,
        class_order: list[int] | list[str] | int | Literal["natural"] | None = None,
        batch_size: PositiveInt = 100,
        images_per_class: PositiveInt | None = None,
        test_share: OpenUnitInterval = 0.2,
        split_file: Path | None = None,
        validation_share: OpenUnitInterval | None = None,
        selection_share: OpenUnitInterval | None = None,
        workers: NonNegativeInt | None = None,
    ) -> None:
        super().__init__()
        self.root, self.benchmark = root, benchmark
        self.base_classes, self.increment, self.class_order = int(base_classes), int(increment), class_order
        self.batch_size, self.images_per_class = int(batch_size), images_per_class
        self.test_share, self.split_file, self.validation_share = test_share, split_file, validation_share
        self.selection_share: float | None = selection_share
        self.workers = workers

    def read(self) -> Source:
        """Return the data, split and capped, with its classes in natural order."""
        source = read_source(self.root, self.benchmark)
        if self.split_file:
            train, test = split_by_list(source.train + source.test if source.test else source.train, self.split_file)
        elif source.test is None:
            train, test = hold_out(source.train, self.test_share)
        else:
            train, test = source.train, source.test
        return replace(source, train=cap(train, self.images_per_class), test=cap(test, self.images_per_class))

    def setup(self, stage: str) -> None:
        source = self.read()
        benchmark = Benchmark.load(self.benchmark)
        usual_order = benchmark.order if benchmark else "natural"
        order = learning_order(source.classes, usual_order if self.class_order is None else self.class_order)
        source = source.select(order, [source.classes[label] for label in order])
        self.origin = source.origin
        self.scenario = Scenario(tuple(source.classes), task_sizes(len(order), self.base_classes, self.increment))
        self.train, self.scored = source.train, cast(Samples, source.test)
        if self.validation_share:
            self.train, self.scored = hold_out(self.train, self.validation_share)
        self.selection = self.train[torch.arange(0)]
        if self.selection_share:
            self.train, self.selection = hold_out(self.train, self.selection_share)
        counts = self.train.labels.bincount(minlength=len(order)).tolist()
        if stage == "fit" and (empty := [name for name, n in zip(source.classes, counts, strict=True) if not n]):
            raise InputError(f"{self.root} has no training images of {some(empty)}.")
        if len(order) < 2:
            raise InputError(f"{self.root} has one class, {some(source.classes)}. Is --data.root one folder too high?")
        if not self.scored:
            raise InputError(f"{self.root} leaves no image to score on: add test images, or a second one to a class.")

    def load(self, prepare: Callable[[Samples], Inputs], stage: str) -> None:
        """Have the backbone turn the images that this stage needs into its inputs."""
        if stage == "fit":
            self._train_inputs = prepare(self.train)
            self._selection_inputs = prepare(self.selection) if self.selection else self._train_inputs
        self._scored_inputs = prepare(self.scored)

    def describe(self) -> dict[str, Any]:
        """Say what is learnt from and scored on, for a run's provenance."""
        return {
            "benchmark": self.benchmark,
            "scored_on": "validation" if self.validation_share else "test",
            "split_hash": split_hash(list(self.scenario.classes), self.train, self.scored),
        }

    @property
    def _module(self) -> TaskModule:
        return cast(Any, self.trainer).lightning_module

    def class_counts(self) -> Tensor:
        """Count the training images of each class of the current task."""
        labels = self._module.new_labels
        return self.train.labels.bincount()[labels.start : labels.stop]

    def class_inputs(self) -> Iterator[Tensor]:
        """Yield all training inputs of each class of the current task in turn, the same on every rank."""
        for label in self._module.new_labels:
            yield self._train_inputs[_rows(self.train, range(label, label + 1))]

    def task_images(self, held_out: bool = False) -> Subset:
        """Return the current task's training images, or those that `selection_share` holds out of them."""
        inputs, samples = (self._selection_inputs, self.selection) if held_out else (self._train_inputs, self.train)
        rows = _rows(samples, self._module.new_labels)
        return Subset(inputs, rows, samples.labels[rows])

    def train_dataloader(self) -> Iterable[Batch]:
        module = self._module  # which enters a new task only after this call
        rows = _rows(self.train, self.scenario.labels(module.schedule.task_of(loop.epoch_index(module.trainer))))
        rows = rows[torch.randperm(len(rows), generator=module.generator("shuffle"))]
        return self._batches(module.augmented(self._train_inputs), self.train, rows, self.batch_size)

    def val_dataloader(self) -> Iterable[Batch]:
        rows = _rows(self.scored, range(self._module.new_labels.stop))
        size = FEATURES_BATCH if isinstance(self._scored_inputs, Tensor) else self.batch_size
        return self._batches(self._scored_inputs, self.scored, rows, size)

    def test_dataloader(self) -> Iterable[Batch]:
        return self.val_dataloader()

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        return Batch(batch.inputs.to(device), batch.labels.to(device), batch.share)  # quicker than the generic walk

    def _batches(self, inputs: Inputs, samples: Samples, rows: Tensor, size: int) -> Iterable[Batch]:
        trainer = self._module.trainer
        batches = Batches(inputs, samples.labels, rows, size, trainer.global_rank, trainer.world_size)
        device, workers = trainer.strategy.root_device, self.workers
        if workers is None:
            workers = 0 if device.type == "cpu" else min(suggested_max_num_workers(trainer.num_devices), MOST_WORKERS)
        if isinstance(inputs, Tensor) or not workers:
            return batches
        return DataLoader(cast(Any, batches), batch_size=None, num_workers=workers, pin_memory=device.type == "cuda")


def _rows(samples: Samples, labels: range) -> Tensor:
    return ((samples.labels >= labels.start) & (samples.labels < labels.stop)).nonzero()[:, 0]
