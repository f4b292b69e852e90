"""The base LightningModule, which maps tasks onto one `trainer.fit`."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, cast

import torch
import torch.nn.functional as F
from lightning import Callback, LightningModule, Trainer
from numpy.typing import ArrayLike
from torch import Tensor

from cl_lightning.tasks import loop
from cl_lightning.tasks.batch import Batch, Step, TaskData
from cl_lightning.tasks.callback import Mechanism, TaskCallback
from cl_lightning.tasks.distributed import Ranks
from cl_lightning.tasks.guards import FiniteGuard, HeapTrim, StopGuard, demand_storable
from cl_lightning.tasks.previous_run import PreviousRun, grown
from cl_lightning.tasks.samples import Inputs, Samples
from cl_lightning.tasks.scenario import EpochSchedule, Scenario
from cl_lightning.utils.classes import title_of
from cl_lightning.utils.errors import InputError, blame
from cl_lightning.utils.plots import Drawing
from cl_lightning.utils.seeding import stable_hash


class _EpochStart(loop.LeanCallback):
    """Lightning calls the module's hooks after the callbacks', which would then see the last task's optimizer."""

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        module.start_epoch()


class TaskModule(LightningModule, ABC):
    """Runs the tasks in order and asks its mechanisms for extra samples and loss terms. It knows none of them.

    A backbone supplies `build`, `prepare`, `forward`, `describe` and `configure_optimizers`, which is called anew
    for each task.

    Args:
        epochs: Epochs of the first task.
        extra_epochs: How many more epochs each task gets than the one before.
    """

    backbone: ClassVar[str | None] = None  # the package whose classifier predicts for it. Subclasses declare their own.
    headline_scores: ClassVar[tuple[str, ...]] = ("avg", "last", "fm")  # in reports
    scenario: Scenario
    schedule: EpochSchedule
    new_labels: range
    task_labels: list[int]  # those with images in this task: the new ones, after any known ones that `learn` updates
    task_callbacks: list[TaskCallback]
    mechanisms: list[Mechanism]  # those among them that make up the method
    ranks: Ranks
    parent: PreviousRun | None = None  # the finished run to which `learn` adds the scenario's last task
    data: TaskData

    def __init__(self, epochs: int, extra_epochs: int = 0) -> None:
        super().__init__()
        self.epochs, self.extra_epochs = epochs, extra_epochs
        self.seed = torch.initial_seed()
        self.task = 0
        self.losses: dict[str, Tensor] = {}  # the latest step's terms
        self.shown: dict[str, Any] = {}  # since the dashboard last looked

    @abstractmethod
    def build(self) -> None:
        """Make the layers, now that the scenario is known."""

    @abstractmethod
    def prepare(self, samples: Samples) -> Inputs:
        """Turn a split's images into what `forward` takes."""

    @abstractmethod
    def forward(self, inputs: Tensor) -> tuple:
        """Return features, logits over the classes seen so far, and whatever else its mechanisms need."""

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """Name the pretrained weights, for a run's provenance."""

    def titles(self) -> list[str]:
        """Name the parts of the run's method."""
        return [title for mechanism in self.mechanisms if (title := title_of(mechanism))]

    def exemplars(self) -> int:
        """Return how many old images the method may keep."""
        return sum(mechanism.exemplars for mechanism in self.mechanisms)

    def findings(self) -> dict[str, Any]:
        """Return entries for the provenance in `results.json`, where the data has decided how the method runs."""
        return {key: value for mechanism in self.mechanisms for key, value in mechanism.describe(self).items()}

    @property
    def learns_scored(self) -> bool:
        """Whether it also learns from the images that it is scored on, after that."""
        return False

    def augmented(self, inputs: Inputs, *purpose: object) -> Inputs:
        """Return what `prepare` made as training sees it, in this epoch and for this purpose."""
        return inputs

    def cross_entropy(self, logits: Tensor, step: Step) -> Tensor:
        """Return the sum over the rows of `step.whole`."""
        return F.cross_entropy(logits, step.whole.labels, reduction="sum")

    @property
    def datamodule(self) -> Any:
        """The `TaskDataModule`. Mechanisms use `data` instead."""
        return cast(Any, self.trainer).datamodule

    def follow(self, previous: PreviousRun) -> None:
        if previous.purpose == "learn":
            self.parent = previous

    @property
    def epoch(self) -> int:
        """The epoch within the current task."""
        return loop.epoch_index(self.trainer) - self.schedule.epochs(self.task).start

    def mechanism[Kind: Mechanism](self, kind: type[Kind]) -> Kind | None:
        """Return the run's mechanism of this kind, for one that builds on another."""
        return next((mechanism for mechanism in self.mechanisms if isinstance(mechanism, kind)), None)

    def needed[Kind: Mechanism](self, kind: type[Kind], by: Mechanism) -> Kind:
        """Return the mechanism that another cannot do without."""
        if (found := self.mechanism(kind)) is None:
            raise InputError(f"{type(by).__name__} builds on {kind.__name__}: add that mechanism too.")
        return found

    def generator(self, *purpose: object) -> torch.Generator:
        """Return a CPU generator that is fixed by the seed, the epoch and `purpose`, and the same on all ranks."""
        return torch.Generator().manual_seed(stable_hash(self.seed, loop.epoch_index(self.trainer), *purpose))

    def shard(self, inputs: Tensor, labels: Tensor) -> Batch:
        """Keep this rank's rows of a batch that all ranks drew alike."""
        return Batch(inputs[self.ranks.mine], labels[self.ranks.mine], len(labels) / self.ranks.count)

    def show(self, tag: str, value: ArrayLike | Tensor | str | Drawing) -> None:
        """Put something on the dashboard. Of several values between two entries, the last counts.

        A number becomes a curve, several a histogram, and a string Markdown. A function is called later, with
        Matplotlib's `Axes` to draw on.
        """
        is_ready = callable(value) or isinstance(value, str | float)
        self.shown[tag] = value if is_ready else torch.as_tensor(value).detach()

    def configure_callbacks(self) -> list[Callback]:
        return [FiniteGuard(), StopGuard(), HeapTrim()]

    def setup(self, stage: str) -> None:
        self.ranks = Ranks.of(self.trainer)
        with self.ranks.together():
            self._set_up(stage)

    def _set_up(self, stage: str) -> None:
        if (precision := self.trainer.precision) != "32-true" and not precision.endswith("-mixed"):
            raise InputError(f"The trained weights are float32, so --trainer.precision cannot be {precision}.")
        self.scenario, self.data = self.datamodule.scenario, self.datamodule.task_data()
        self.first_task = len(self.scenario) - 1 if self.parent else 0
        self.schedule = EpochSchedule(
            self.epochs + task * self.extra_epochs if task >= self.first_task else 0
            for task in range(len(self.scenario))
        )
        loop.stop_after(self.trainer, self.schedule.total)
        if not self.automatic_optimization:
            loop.leave_unwrapped(self.trainer.strategy)
        callbacks = cast(Any, self.trainer).callbacks
        callbacks[:] = [_EpochStart(), *(each for each in callbacks if not isinstance(each, _EpochStart))]
        self.task_callbacks = [each for each in callbacks if isinstance(each, TaskCallback)]
        self.mechanisms = [each for each in self.task_callbacks if isinstance(each, Mechanism)]
        for callback in self.task_callbacks:
            if not isinstance(self, kind := callback.backbone()):
                raise InputError(
                    f"The mechanism {type(callback).__name__} works on a {kind.__name__}, not a {type(self).__name__}."
                )
        self._enter(self.first_task)
        self.build()
        for callback in self.task_callbacks:
            callback.on_build(self)
        if self.parent:
            self.inherit(self.parent)
        self.datamodule.load(self.prepare, stage)

    def inherit(self, parent: PreviousRun) -> None:
        """Take a finished run's weights and states over."""
        fresh, old, states = self.state_dict(), parent.weights, parent.checkpoint["callbacks"]
        with blame("these settings do not suit the model's weights", KeyError, RuntimeError):
            self.load_state_dict({name: grown(old[name], fresh[name]) for name in fresh | old})
        for callback in self.task_callbacks:
            if callback.saved:
                if callback.state_key not in states:
                    raise InputError(f"The model was learnt without {callback.state_key}, which cannot start halfway.")
                callback.inherit(self, states[callback.state_key])

    def _enter(self, task: int) -> None:
        self.task, self.new_labels = task, self.scenario.labels(task)
        self.task_labels = self.data.task_labels(task)
        loop.score_after(self.trainer, self.schedule.epochs(task).stop)

    def start_epoch(self) -> None:
        epoch = loop.epoch_index(self.trainer)
        torch.manual_seed(stable_hash(self.seed, epoch, self.global_rank))  # checkpoints hold no random state
        self._enter(self.schedule.task_of(epoch))
        if self.epoch == 0:
            for callback in self.task_callbacks:
                callback.on_task_start(self)
            self._broadcast_weights()
            self._check_states()
            loop.renew_optimizers(self.trainer)
        for callback in self.task_callbacks:
            callback.on_epoch_begin(self)

    def training_step(self, batch: Batch, batch_index: int) -> Tensor:
        whole = batch
        for mechanism in self.mechanisms:
            if (extra := mechanism.extra_samples(self, batch_index)) is not None:
                whole = whole.join(extra)
        features, logits, *_ = output = self(whole.inputs)
        step = Step(batch, features[: len(batch.labels)], logits[: len(batch.labels)], whole, output)
        terms: dict[str, Tensor] = {}
        for mechanism in self.mechanisms:
            logits = mechanism.adjust_logits(self, logits)
            for name, term in mechanism.loss(self, step).items():
                terms[name] = terms[name] + term if name in terms else term
        cross_entropy = self.cross_entropy(logits, step) / whole.share
        total = sum(terms.values(), cross_entropy)
        self.losses.clear()
        self.losses.update(terms, cross_entropy=cross_entropy, total=total)
        return total

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_index: int) -> None:
        if batch_index + 1 < self.trainer.num_training_batches:
            return
        with torch.no_grad():  # `on_train_epoch_end` would come after scoring
            for callback in self.task_callbacks:
                callback.on_epoch_done(self)
            if self.epoch + 1 == len(self.schedule.epochs(self.task)):
                for callback in self.task_callbacks:
                    callback.on_task_end(self)
                self._broadcast_weights()

    def _broadcast_weights(self) -> None:
        """DDP shares gradients alone. Hooks that set weights may round, or draw, differently on each rank."""
        self.ranks.broadcast(0, [*self.parameters(), *self.buffers()])

    def _check_states(self) -> None:
        """A run may go long without saving, and should not learn only then that it cannot."""
        with self.ranks.together():
            for callback in self.task_callbacks:
                demand_storable(callback.state_dict(), type(callback).__name__)

    def validation_step(self, batch: Batch) -> Tensor:
        """Return the logits, for callbacks to score."""
        return self(batch.inputs)[1]

    def test_step(self, batch: Batch) -> Tensor:
        return self.validation_step(batch)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._check_states()
        checkpoint.update(task=self.task, backbone=vars(type(self)).get("backbone"))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._enter(checkpoint["task"])
