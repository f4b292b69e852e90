"""The task-sequencing DataModule."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

import torch
from jsonargparse.typing import NonNegativeInt, OpenUnitInterval, PositiveInt
from lightning import LightningDataModule
from torch import Tensor

from cl_lightning.data.batches import loader
from cl_lightning.data.classes import Benchmark, learning_order
from cl_lightning.data.duplicates import Findings, Handling, Screened, screen
from cl_lightning.data.framing import Framing, framing_of
from cl_lightning.data.sources.roots import read_source
from cl_lightning.data.sources.source import Source, canonical
from cl_lightning.data.splits import cap, fingerprints, hold_out, split_by_list, split_hash
from cl_lightning.tasks import Batch, Scenario, TaskModule, loop
from cl_lightning.tasks.batch import TaskData
from cl_lightning.tasks.distributed import Ranks
from cl_lightning.tasks.previous_run import PreviousRun
from cl_lightning.tasks.samples import FeatureOrigin, Inputs, Samples, Subset
from cl_lightning.tasks.scenario import BenchmarkName, task_sizes
from cl_lightning.tasks.scores import Coverage
from cl_lightning.utils.errors import InputError, some
from cl_lightning.utils.tables import empty_table

FEATURES_BATCH = 1024  # in scoring
OWN_DATA = ("validation_share", "images_per_class")  # settings that were for a run's own data alone


class Splits(NamedTuple):
    train: Samples
    selection: Samples
    scored: Samples
    repeats: Tensor
    findings: Findings


def _only(inputs: Any, rows: Tensor) -> Inputs:
    """Return these ascending rows alone. Consecutive rows of a tensor are not copied."""
    if not isinstance(inputs, Tensor):
        return inputs.subset(rows)
    if len(rows) and rows[-1] - rows[0] < len(rows):
        return inputs[rows[0] : rows[-1] + 1]
    is_table = inputs.ndim == 2 and inputs.dtype == torch.float32 and inputs.is_cpu
    return torch.index_select(inputs, 0, rows, out=empty_table(len(rows), inputs.shape[1]) if is_table else None)


class TaskDataModule(LightningDataModule):
    """Plans the tasks, trains on the current task's images alone, and scores on all classes seen so far.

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
        duplicates: With `scenes`, identical images count once, and near-identical ones stay on one side of a split.
            `identical` does the first alone, and `keep` neither. With null, `keep` for a benchmark and else `scenes`.
        framing: How a picture becomes square: `whole` keeps all of it, and `crop` its centre. With null, `crop` for a
            benchmark and else `whole`. A stored model, and stored features, keep theirs.
        skip_unreadable: List the images that cannot be read and continue without them, in place of stopping.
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
        duplicates: Handling | None = None,
        framing: Framing | None = None,
        skip_unreadable: bool = False,
    ) -> None:
        super().__init__()
        self.root, self.benchmark = root, benchmark
        self.base_classes, self.increment = int(base_classes), increment and int(increment)
        self.class_order = class_order
        self.batch_size, self.images_per_class = int(batch_size), images_per_class
        self.test_share, self.split_file, self.validation_share = test_share, split_file, validation_share
        self.selection_share: float | None = selection_share
        self.workers, self.duplicates, self.skip_unreadable = workers, duplicates, skip_unreadable
        self.chosen_framing = framing
        self.source: Source | None = None  # images in memory, in place of `root`
        self.origin: FeatureOrigin | None = None
        self.known: Scenario | None = None  # a finished model's tasks. A fit then adds one with the data's classes.
        self.is_own_data = True  # whether `test` scores the images that its run scored
        self.learnt_before = torch.empty(0, dtype=torch.long)  # the fingerprints of images to skip
        self._repeats_before = torch.empty(0, dtype=torch.long)  # those of earlier runs' `repeated_images`
        self._tested: PreviousRun | None = None
        self._scores_unsplit_whole = False
        self._stage: str | None = None

    def follow(self, previous: PreviousRun) -> None:
        """Take a stored run's classes over, and treat images as it did, where no setting says otherwise."""
        self.chosen_framing = self.chosen_framing or framing_of(previous.provenance["weights"])
        if previous.purpose == "resume":
            self.duplicates = self.duplicates or previous.provenance["duplicates"]["handling"]
        else:
            self.known, self._repeats_before = previous.scenario, previous.checkpoint["repeated_images"]
            self.learnt_before = previous.checkpoint["learnt_images"]
            self._tested = previous if previous.purpose == "test" else None

    @property
    def framing(self) -> Framing:
        if self.origin:
            return framing_of(self.origin.encoder)
        return self.chosen_framing or ("crop" if self.benchmark else "whole")

    @property
    def handling(self) -> Handling:
        return self.duplicates or ("keep" if self.benchmark else "scenes")

    @property
    def screens_images(self) -> bool:
        """Whether each image is decoded before it is split, so that none can be unreadable later."""
        return self.handling != "keep" or self.skip_unreadable

    @property
    def _name(self) -> str:
        return "the given data" if self.source else str(self.root)

    def _list(self) -> Source:
        """Find the images, without reading any."""
        source = self.source or read_source(self.root, self.benchmark, self.known.classes if self.known else ())
        self._is_unsplit = source.test is None and not self.split_file and not self._scores_unsplit_whole
        if self.split_file:
            train, test = split_by_list(source.train + source.test if source.test else source.train, self.split_file)
            return replace(source, train=train, test=test)
        if source.test is None and self._scores_unsplit_whole:
            return replace(source, train=source.train[:0], test=source.train)
        return source

    def _split(self, source: Source, learnt_scenes: Tensor | None = None) -> Source:
        train, test = source.train, source.test
        if test is None:
            train, test = hold_out(train, self.test_share, learnt_scenes)
        return replace(source, train=cap(train, self.images_per_class), test=cap(test, self.images_per_class))

    def _screened(self, source: Source, ranks: Ranks) -> Screened:
        """Read the images, leave out those that must not count, and split and cap the rest."""
        if self.images_per_class and not len(self.learnt_before):  # a quick run reads no more than it uses
            source = self._split(source)
        if self._stage == "test" and not (self.screens_images or len(self.learnt_before)):
            nothing = torch.empty(0, dtype=torch.long)  # can be left out, so the training images need not be read
            return Screened(self._split(source), nothing, nothing, Findings(self.handling))
        if self._scores_unsplit_whole:  # other data's training images matter only if the model has learnt them
            train = source.train.keyed(ranks)
            source = replace(source, train=train[torch.isin(fingerprints(train, source.classes), self.learnt_before)])
        found = screen(source, self.handling, self.skip_unreadable, self.learnt_before, self._stage == "fit", ranks)
        return found._replace(source=self._split(found.source, found.learnt_scenes))

    def read(self, ranks: Ranks) -> Screened:
        """Return the data, screened, split and capped, with its classes in natural order."""
        return self._screened(self._list(), ranks)

    def _plan(self, classes: list[str]) -> tuple[list[int | None], Scenario]:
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
        if new and self._stage != "fit":
            raise InputError(f"{self.root} has classes that the model has not learnt: {some(new)}.")
        scenario = self.known.with_task(new) if self._stage == "fit" else self.known
        return [label_of.get(name) for name in scenario.classes], scenario

    def setup(self, stage: str) -> None:
        """List the images and plan the tasks. The images are read later, when the quick checks are over."""
        if self._stage == stage:
            return
        self._stage = stage
        if self._tested:
            self._set_up_test(self._tested)
        else:
            self._set_up()

    def _set_up_test(self, run: PreviousRun) -> None:
        """Split the run's own data as the run did. Of other data, score all that the model has not learnt."""
        chosen = self.duplicates
        self.duplicates = chosen or run.provenance["duplicates"]["handling"]
        self.learnt_before = run.checkpoint["learnt_before"]
        with suppress(InputError), Ranks.of(self.trainer).together():  # a fault of any data comes again below
            self._set_up()
            if self.describe()["split_hash"] == run.provenance["split_hash"]:
                return
        self.is_own_data, self.duplicates = False, chosen
        for name in {*OWN_DATA, "selection_share"} - run.overridden:
            setattr(self, name, None)
        self.learnt_before = torch.cat([run.checkpoint["learnt_images"], self._repeats_before])
        # Without a record of what was learnt, the rest of an unsplit folder may be the run's training images.
        self._scores_unsplit_whole = bool(len(self.learnt_before)) and "test_share" not in run.overridden
        self._set_up()

    def _set_up(self) -> None:
        vars(self).pop("splits", None)
        with Ranks.of(self.trainer).together():
            source = self._list()
            order, self.scenario = self._plan(source.classes)
            self._listed, self.origin = source.select(order, self.scenario.classes), source.origin
            if self.origin and self.chosen_framing not in (None, self.framing):
                raise InputError(
                    f"The features in {self.root} have the framing {self.framing}, and this run has "
                    f"{self.chosen_framing}. Encode them again with --data.framing {self.chosen_framing}."
                )
            if self._stage == "fit":
                self._demand_training_images(self._listed.train)
            if len(classes := self.scenario.classes) < 2:
                raise InputError(f"{self.root} has one class, {some(classes)}. Is --data.root one folder too high?")

    @cached_property
    def splits(self) -> Splits:
        source, learnt_scenes, repeats, findings = self._screened(self._listed, Ranks.of(self.trainer))
        train, scored = source.train, cast(Samples, source.test)
        if self.validation_share:
            train, scored = hold_out(train, self.validation_share, learnt_scenes)
        if self.handling == "keep":  # a held-out share may then repeat training images too
            findings.test_repeats = sum(map({*train.keys}.__contains__, scored.keys))
        splits = Splits(*hold_out(train, self.selection_share, learnt_scenes), scored, repeats, findings)
        self._check(splits)
        return splits

    @property
    def train(self) -> Samples:
        return self.splits.train

    @property
    def scored(self) -> Samples:
        return self.splits.scored

    def learnt_images(self, with_scored: bool) -> Tensor:
        """Return the fingerprints of all images that the model learns from, in this run and before it."""
        parts = (self.train, self.splits.selection, self.scored)[: 3 if with_scored else 2]
        return torch.cat([self.learnt_before, *(fingerprints(part, self.scenario.classes) for part in parts)]).unique()

    def repeated_images(self) -> Tensor:
        """Return the fingerprints of test images that repeat learnt ones, so that no later `test` scores them."""
        return torch.cat([self._repeats_before, self.splits.repeats]).unique()

    def scored_images(self) -> Tensor:
        return fingerprints(self.scored, self.scenario.classes).unique()

    def coverage(self, classes: int) -> Coverage:
        """Count what is scored once this many classes have been seen."""
        pairs = torch.stack([self.scored.labels, self.scored.scenes])[:, self.scored.labels < classes]
        return Coverage(pairs.shape[1], len({*zip(*pairs.tolist(), strict=True)}), len(pairs[0].unique()), classes)

    def _demand_training_images(self, train: Samples, cause: str = "") -> None:
        classes, old = self.scenario.classes, len(self.known.classes) if self.known else 0
        counts = train.labels.bincount(minlength=len(classes)).tolist()
        if (empty := [name for name, n in zip(classes[old:], counts[old:], strict=True) if not n]) or not train:
            raise InputError(f"{self._name} has no training images of {some(empty) or 'any class'}{cause}.")

    def _check(self, splits: Splits) -> None:
        is_fit, findings = self._stage == "fit", splits.findings
        if findings.learnt_before and not (splits.train if is_fit else splits.scored):
            raise InputError(
                f"The model has learnt all {'training' if is_fit else 'scored'} images in {self._name} already."
            )
        if is_fit:
            self._demand_training_images(splits.train, ", but for those that are unreadable or lie in two classes")
        if not splits.scored and (not is_fit or self.validation_share):
            repeats = ", since its images repeat each other" if findings.test_repeats or findings.near_identical else ""
            raise InputError(
                f"{self._name} leaves no image to score on{repeats}: add test images, or a second one to a class."
            )

    @property
    def scored_on(self) -> str:
        return "validation" if self.validation_share else "held-out" if self._is_unsplit else "test"

    def describe(self) -> dict[str, Any]:
        """Say what is learnt from and scored on, for a run's provenance."""
        return {
            "benchmark": self.benchmark,
            "scored_on": self.scored_on,
            "split_hash": split_hash(list(self.scenario.classes), self.train, self.scored),
            "duplicates": asdict(self.splits.findings),
        }

    def load(self, prepare: Callable[[Samples], Inputs], stage: str) -> None:
        """Have the module turn the images that this stage needs into its inputs, and name all bad ones at once."""
        train, selection, scored, *_ = self.splits
        if stage != "fit":
            train, selection = train[:0], selection[:0]
        self._samples = (train + selection + scored).keyed(self._module.ranks)
        rows = torch.arange(len(self._samples)).split([len(train), len(selection), len(scored)])
        self._parts = dict(zip(("train", "selection", "scored"), rows, strict=True))
        self._inputs = prepare(self._samples)
        self._task_images: dict[tuple[int, str], Subset] = {}

    @property
    def _module(self) -> TaskModule:
        return cast(Any, self.trainer).lightning_module

    def _rows(self, part: str, labels: range) -> Tensor:
        rows = self._parts[part]
        return rows[(self._samples.labels[rows] >= labels.start) & (self._samples.labels[rows] < labels.stop)]

    def _taught_in(self, task: int) -> range:
        """A task that is added to a finished model may bring more images of its classes."""
        return range(len(self.scenario.classes)) if self.known else self.scenario.labels(task)

    def task_labels(self, task: int) -> list[int]:
        return self.train.labels.unique().tolist() if self.known else [*self.scenario.labels(task)]

    def current(self, part: Literal["train", "scored"]) -> tuple[Inputs, Tensor, Tensor]:
        """Return the inputs, labels and scenes of the current task's training images, or of all that are scored."""
        labels = range(len(self.scenario.classes)) if part == "scored" else self._taught_in(self._module.task)
        rows = self._rows(part, labels)
        return _only(self._inputs, rows), self._samples.labels[rows], self._samples.scenes[rows]

    def task_images(self, held_out: bool = False) -> Subset:
        return self._images_of(self._module.task, "selection" if held_out else "train")

    def _images_of(self, task: int, part: str) -> Subset:
        if (task, part) not in self._task_images:
            self._task_images = {key: images for key, images in self._task_images.items() if key[0] == task}
            rows = self._rows(part, self._taught_in(task))
            inputs, labels = _only(self._inputs, rows), self._samples.labels[rows]
            self._task_images[task, part] = Subset(inputs, torch.arange(len(rows)), labels)
        return self._task_images[task, part]

    def task_data(self) -> TaskData:
        settings = self.origin, self.framing, self.batch_size, self.selection_share
        return TaskData(*settings, self.task_labels, self.task_images)

    def _coming_task(self) -> int:
        """Lightning may ask for either loader before the module has entered the epoch's task."""
        return self._module.schedule.task_of(loop.epoch_index(self._module.trainer))

    def train_dataloader(self) -> Iterable[Batch]:
        task = self._coming_task()
        inputs, rows, labels = self._inputs, self._rows("train", self._taught_in(task)), self._samples.labels
        if hasattr(inputs, "subset"):  # which is quicker to read in a shuffled order
            inputs, rows, labels = self._images_of(task, "train")
        if not self._module.automatic_optimization:  # a closed-form head takes one step, and needs no batch
            rows = rows[:0]
        rows = rows[torch.randperm(len(rows), generator=self._module.generator("shuffle"))]
        return loader(self._module.trainer, self._module.augmented(inputs), labels, rows, self.batch_size, self.workers)

    def val_dataloader(self) -> Iterable[Batch]:
        return self._scoring(self.scenario.labels(self._coming_task()).stop)

    def test_dataloader(self) -> Iterable[Batch]:
        return self._scoring(len(self.scenario.classes))

    def _scoring(self, classes: int) -> Iterable[Batch]:
        size = FEATURES_BATCH if isinstance(self._inputs, Tensor) else self.batch_size
        rows = self._rows("scored", range(classes))
        return loader(self._module.trainer, self._inputs, self._samples.labels, rows, size, self.workers)

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        return Batch(batch.inputs.to(device), batch.labels.to(device), batch.share)  # quicker than the generic walk
