"""Which classes a run learns in which task, and which images it learns from and scores."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, cast

import torch
from jsonargparse.typing import NonNegativeInt, OpenUnitInterval, PositiveInt
from lightning import LightningDataModule
from torch import Tensor

from cl_lightning.benchmarks import BenchmarkName
from cl_lightning.data.classes import Benchmark, learning_order
from cl_lightning.data.roots import read_source
from cl_lightning.data.source import Source, canonical
from cl_lightning.data.splits import cap, fingerprints, hold_out, split_by_list, split_hash
from cl_lightning.errors import InputError, some
from cl_lightning.tasks import Scenario
from cl_lightning.tasks.ranks import Ranks
from cl_lightning.tasks.samples import Samples
from cl_lightning.tasks.scenario import task_sizes


class DataPlan(LightningDataModule):
    """The data's settings, and the scenario and the splits that follow from them.

    Args:
        root: Class folders, a table of labels, Parquet files or features. CIFAR-100 and the digits need none.
        benchmark: Picks the classes, their names and their usual order. With null, all classes are learnt.
        base_classes: Classes in the first task. With 0, it is as large as the others.
        increment: Classes in each further task. The last task takes what is left. With null, it takes them all.
        class_order: A list of class names or indices, a text file with one a line, a seed to shuffle by, or
            `natural`. With null, the benchmark's order if there is one, else `natural`.
        batch_size: Images in a step, over all ranks together.
        images_per_class: A cap on each split, for quick runs.
        test_share: The share of each class that is held out for scoring where the data has no test split. With
            null, none is.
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
        increment: PositiveInt | None = 10,
        class_order: list[int] | list[str] | int | Literal["natural"] | Path | None = None,
        batch_size: PositiveInt = 100,
        images_per_class: PositiveInt | None = None,
        test_share: OpenUnitInterval | None = 0.2,
        split_file: Path | None = None,
        validation_share: OpenUnitInterval | None = None,
        selection_share: OpenUnitInterval | None = None,
        workers: NonNegativeInt | None = None,
    ) -> None:
        super().__init__()
        self.root, self.benchmark = root, benchmark
        self.base_classes, self.increment, self.class_order = (
            int(base_classes),
            increment and int(increment),
            class_order,
        )
        self.batch_size, self.images_per_class = int(batch_size), images_per_class
        self.test_share, self.split_file, self.validation_share = test_share, split_file, validation_share
        self.selection_share: float | None = selection_share
        self.workers = workers
        self.known: Scenario | None = None  # a finished model's tasks. A fit then adds one with the data's classes.
        self.learnt_before = torch.empty(0, dtype=torch.long)  # the fingerprints of images to pass over
        self.passed_over, self.scores_unsplit_whole = 0, False

    def read(self) -> Source:
        """Return the data, split and capped, with its classes in natural order."""
        self.passed_over = 0
        source = read_source(self.root, self.benchmark, self.known.classes if self.known else ())
        self._is_unsplit = source.test is None and not self.split_file and not self.scores_unsplit_whole
        if self.split_file:
            train, test = split_by_list(source.train + source.test if source.test else source.train, self.split_file)
            source = replace(source, train=train, test=test)
        source = self._unlearnt(source) if len(self.learnt_before) else source
        if source.test is not None:
            train, test = source.train, source.test
        elif self.scores_unsplit_whole:
            train, test = source.train[:0], source.train
        else:
            train, test = hold_out(source.train, self.test_share)
        return replace(source, train=cap(train, self.images_per_class), test=cap(test, self.images_per_class))

    def _plan(self, classes: list[str], stage: str) -> tuple[list[int | None], Scenario]:
        """Return the data's label of each class in learning order, and the tasks."""
        if self.known is None:
            benchmark = Benchmark.load(self.benchmark)
            usual_order = benchmark.order if benchmark else "natural"
            order = learning_order(classes, usual_order if self.class_order is None else self.class_order)
            sizes = task_sizes(len(order), self.base_classes, self.increment or len(order))
            return [*order], Scenario(tuple(classes[label] for label in order), sizes)
        spelling = {canonical(name): name for name in self.known.classes}
        label_of = {spelling.get(name, name): label for label, name in enumerate(classes)}
        new = sorted(label_of.keys() - set(self.known.classes), key=label_of.__getitem__)
        if new and stage != "fit":
            raise InputError(f"{self.root} has classes that the model has not learnt: {some(new)}.")
        scenario = self.known.with_task(new) if stage == "fit" else self.known
        return [label_of.get(name) for name in scenario.classes], scenario

    def setup(self, stage: str) -> None:
        with Ranks.of(self.trainer).together():
            self._set_up(stage)

    def _set_up(self, stage: str) -> None:
        source = self.read()
        order, self.scenario = self._plan(source.classes, stage)
        source = source.select(order, self.scenario.classes)
        self.origin = source.origin
        train, scored = source.train, cast(Samples, source.test)
        if self.validation_share:
            train, scored = hold_out(train, self.validation_share)
        train, selection = hold_out(train, self.selection_share)
        self._samples, middle = train + selection + scored, len(train) + len(selection)
        self._parts = {
            "train": slice(len(train)),
            "selection": slice(len(train), middle),
            "scored": slice(middle, None),
        }
        self.train, self.selection, self.scored = (self._samples[part] for part in self._parts.values())
        self._check(stage)

    def _unlearnt(self, source: Source) -> Source:
        """An image that the model has learnt would count twice, or flatter its score."""

        def fresh(samples: Samples) -> Samples:
            samples = samples.keyed(Ranks.of(self.trainer))
            is_learnt = torch.isin(fingerprints(samples, source.classes), self.learnt_before)
            self.passed_over += int(is_learnt.sum())
            return samples[~is_learnt]

        return replace(source, train=fresh(source.train), test=source.test and fresh(source.test))

    def _keyed(self) -> Samples:
        """Read each image's bytes, once, when the quick checks are over."""
        self._samples = self._samples.keyed(Ranks.of(self.trainer))
        return self._samples

    def learnt_images(self, with_scored: bool) -> Tensor:
        """Return the fingerprints of all images that the model learns from, in this run and before it."""
        samples = self._keyed()[: None if with_scored else self._parts["scored"].start]
        return torch.cat([self.learnt_before, fingerprints(samples, self.scenario.classes)]).unique()

    def scored_images(self) -> Tensor:
        return fingerprints(self._keyed()[self._parts["scored"]], self.scenario.classes).unique()

    def _check(self, stage: str) -> None:
        classes, old = self.scenario.classes, len(self.known.classes) if self.known else 0
        counts = self.train.labels.bincount(minlength=len(classes)).tolist()
        empty = [name for name, n in zip(classes[old:], counts[old:], strict=True) if not n]
        if self.passed_over and not (self.train if stage == "fit" else self.scored):
            kind = "training" if stage == "fit" else "scored"
            raise InputError(f"The model has learnt all {kind} images in {self.root} already.")
        if stage == "fit" and (empty or not self.train):
            raise InputError(f"{self.root} has no training images of {some(empty) or 'any class'}.")
        if len(classes) < 2:
            raise InputError(f"{self.root} has one class, {some(classes)}. Is --data.root one folder too high?")
        if not self.scored and (stage != "fit" or self.validation_share):
            raise InputError(f"{self.root} leaves no image to score on: add test images, or a second one to a class.")

    @property
    def scored_on(self) -> str:
        return "validation" if self.validation_share else "held-out" if self._is_unsplit else "test"

    def describe(self) -> dict[str, Any]:
        """Say what is learnt from and scored on, for a run's provenance."""
        return {
            "benchmark": self.benchmark,
            "scored_on": self.scored_on,
            "split_hash": split_hash(list(self.scenario.classes), self.train, self.scored),
        }
