"""The LightningModule that fine-tunes a network on images."""

import logging
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

import torch
import torch.nn.functional as F
from jsonargparse.typing import NonNegativeFloat, PositiveFloat, PositiveInt
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.data.mixup import mixup_target
from timm.optim import param_groups_weight_decay
from timm.scheduler import CosineLRScheduler
from torch import Tensor, nn

from cl_lightning.data.framing import described
from cl_lightning.finetune.augmentation import Augmentation, Transform
from cl_lightning.finetune.dataset import ImageDataset, checked
from cl_lightning.tasks import Batch, Step, TaskModule
from cl_lightning.tasks.samples import Inputs, Samples
from cl_lightning.utils.errors import InputError

log = logging.getLogger(__name__)


class FineTuneModule(TaskModule):
    """Fine-tunes a network on each task's images. A subclass supplies `build_network`.

    Args:
        image_size: The side that images are cut to.
        augmentation: How images are changed.
        lr: AdamW's learning rate, before `lr_scale`.
        lr_scale: Task t, counted from 1, learns at lr × lr_scale^t.
        warmup_lr: Where a task's warm-up starts.
        min_lr: Where its cosine ends.
        warmup_epochs: The length of the warm-up.
        lr_by_step: Change the rate at every step, which suits few epochs. Otherwise it changes by epoch.
        weight_decay: AdamW's, on all matrices but those that the network's `no_weight_decay()` names.
        epochs: Epochs of each task.
    """

    headline_scores = ("aa", "aia", "fm")
    network: nn.Module
    pixel_mean: Sequence[float] = IMAGENET_DEFAULT_MEAN  # of each channel, from 0 to 1. `build_network` may set both.
    pixel_std: Sequence[float] = IMAGENET_DEFAULT_STD

    def __init__(
        self,
        image_size: PositiveInt = 224,
        augmentation: Augmentation = Augmentation(),  # noqa: B008
        lr: NonNegativeFloat = 1e-4,
        lr_scale: PositiveFloat = 0.5,
        warmup_lr: NonNegativeFloat = 1e-5,
        min_lr: NonNegativeFloat = 1e-5,
        warmup_epochs: NonNegativeFloat = 5,
        lr_by_step: bool = False,
        weight_decay: NonNegativeFloat = 0.1,
        epochs: PositiveInt = 40,
    ) -> None:
        super().__init__(int(epochs))
        self.transform = Transform(int(image_size), augmentation)
        self.lr, self.lr_scale, self.weight_decay = float(lr), float(lr_scale), float(weight_decay)
        self.warmup_lr, self.min_lr = float(warmup_lr), float(min_lr)
        self.warmup_epochs, self.lr_by_step = float(warmup_epochs), lr_by_step

    @abstractmethod
    def build_network(self, classes: int) -> nn.Module:
        """Return a network whose output is a tuple that starts with features and the logits of all `classes`.

        LUCIR and X-DER also need its `head`, the linear layer from those features to those logits.
        """

    def run_network(self, images: Tensor) -> Any:
        """Return the network's output. A subclass overrides this to pass it more arguments."""
        return self.network(images)

    @property
    def _title(self) -> str:
        return type(self).__name__.removesuffix("Module")

    def build(self) -> None:
        if self.data.origin:
            raise InputError(f"{self.data.origin.folder} holds features, but {self._title} learns from images.")
        self._is_old_in_loss = any(mechanism.adds_old_classes for mechanism in self.mechanisms)
        if self.trainer.state.fn == "fit":
            self._refuse_lone_classes()
        self.network = self.build_network(len(self.scenario.classes))
        self.transform = replace(self.transform, framing=self.data.framing, mean=self.pixel_mean, std=self.pixel_std)

    def on_fit_start(self) -> None:
        if self.warmup_epochs >= self.epochs:
            log.warning("The warm-up takes all epochs, so --model.lr is never reached. Lower --model.warmup_epochs.")

    def _refuse_lone_classes(self) -> None:
        for task in range(self.first_task, len(self.scenario)):
            if len(self.data.task_labels(task)) == 1 and not self._is_old_in_loss:
                way_out = (
                    "Add images of a second class, new or known, to the folder."
                    if self.parent
                    else "Change --data.increment or --data.base_classes, or replay with er.yaml or lucir.yaml."
                )
                raise InputError(
                    f"Task {task + 1} has one class, and {self._title} learns by telling a task's classes apart. "
                    + way_out
                )

    def describe(self) -> dict[str, str]:
        return {"model": self._title} | described(self.transform.framing)

    def prepare(self, samples: Samples) -> ImageDataset:
        return ImageDataset(checked(samples.items, self.ranks), self.transform)

    def augmented(self, inputs: Inputs, *purpose: object) -> ImageDataset:
        return replace(cast(ImageDataset, inputs), seed=self.generator("augment", *purpose).initial_seed())

    def forward(self, inputs: Tensor) -> Any:
        """Return the network's output, with its logits cut to the classes seen. A named tuple keeps its type."""
        features, logits, *rest = output = self.run_network(inputs)
        return getattr(output, "_make", tuple)((features, logits[:, : self.new_labels.stop], *rest))

    def copy_weights(self) -> dict[str, Tensor]:
        return {name: weight.clone() for name, weight in self.network.state_dict().items()}

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switch dropout off and hold batch statistics still, and then give each layer its own mode back."""
        modes = {layer: layer.training for layer in self.modules()}
        self.eval()
        try:
            yield
        finally:
            for layer, mode in modes.items():
                layer.training = mode

    @torch.no_grad()
    def apply_to(self, inputs: Inputs, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return these rows' features and logits over all classes, later ones too, as in scoring and on every rank."""
        batches = (inputs[each].to(self.device) for each in rows[self.ranks.mine].split(self.data.batch_size))
        with self.evaluating():
            outputs = [self.run_network(batch)[:2] for batch in batches]
        features, logits = (self.ranks.all_gather(torch.cat(x), len(rows)) for x in zip(*outputs, strict=True))
        return features, logits

    def training_step(self, batch: Batch, batch_index: int) -> Tensor:
        seed = self.generator("mix", batch_index).initial_seed()
        inputs, targets = self.transform.mix(batch.inputs, batch.labels, len(self.scenario.classes), seed)
        return super().training_step(batch._replace(inputs=inputs, targets=targets), batch_index)

    @property
    def classes_in_loss(self) -> list[int]:
        """The current task's classes alone, unless old ones are replayed."""
        return list(range(self.new_labels.stop)) if self._is_old_in_loss else self.task_labels

    def cross_entropy(self, logits: Tensor, step: Step) -> Tensor:
        """As in the authors' code, targets are smoothed over all classes, and then cut to those in the loss."""
        replayed, smoothing = step.whole.labels[len(step.batch.labels) :], self.transform.settings.label_smoothing
        extra = mixup_target(replayed, len(self.scenario.classes), smoothing=smoothing)
        classes = self.classes_in_loss
        targets = F.normalize(torch.cat([cast(Tensor, step.batch.targets), extra])[:, classes], p=1)
        return F.cross_entropy(logits[:, classes], targets, reduction="sum")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        exempt = [f"network.{name}" for name in getattr(self.network, "no_weight_decay", set)()]
        groups = param_groups_weight_decay(self, self.weight_decay, no_weight_decay_list=exempt)
        lr = self.lr * self.lr_scale ** (self.task + 1)
        # Under mixed precision, Lightning can neither clip a fused optimizer's gradients nor show them unscaled.
        optimizer = torch.optim.AdamW(groups, lr, fused=self.trainer.precision == "32-true")
        warm_up: dict[str, Any] = {"warmup_t": self.warmup_epochs, "warmup_lr_init": self.warmup_lr}
        # There is one cycle, so its decay changes nothing. It keeps timm from warning about a single epoch.
        self._rates = CosineLRScheduler(optimizer, self.epochs, self.min_lr, cycle_decay=0, **warm_up)
        return optimizer

    def start_epoch(self) -> None:
        """The rate follows from the place in the task alone, so a resumed run needs no state for it."""
        super().start_epoch()
        self._rates.step(self.epoch)

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_index: int) -> None:
        if self.lr_by_step:
            self._rates.step(cast(int, self.epoch + (batch_index + 1) / self.trainer.num_training_batches))
        super().on_train_batch_end(outputs, batch, batch_index)
