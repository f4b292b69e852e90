"""The Vim LightningModule."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F
from jsonargparse.typing import NonNegativeFloat, PositiveFloat, PositiveInt
from timm.data.mixup import mixup_target
from timm.optim import param_groups_weight_decay
from timm.scheduler import CosineLRScheduler
from torch import Tensor

from cl_lightning.data.framing import described
from cl_lightning.finetune.augmentation import Augmentation, Transform
from cl_lightning.finetune.dataset import ImageDataset, checked
from cl_lightning.tasks import Batch, Step, TaskModule
from cl_lightning.tasks.samples import Inputs, Samples
from cl_lightning.utils.errors import InputError
from cl_lightning.utils.files import file_sha256
from cl_lightning.vim import weights
from cl_lightning.vim.network import Output, Vim
from cl_lightning.vim.scan import back_ends

log = logging.getLogger(__name__)


class VimModule(TaskModule):
    """Fine-tunes all of a Vision Mamba on each task. The defaults are Vim-small, as Inf-SSM trains it on Caltech-256.

    Args:
        pretrained: `official` for the authors' tiny or small weights, a file in their layout,
            `hf-hub:OWNER/REPOSITORY/FILE`, or null to start from random weights. The head is always new.
        width: 192 for Vim-tiny, 384 for Vim-small.
        depth: Blocks.
        patch_size: The side of a token, in pixels.
        image_size: The side that images are cut to. Pretrained positions are resized to suit it.
        states: Of each channel's state-space system.
        augmentation: How images are changed.
        lr: AdamW's learning rate, before `lr_scale`.
        lr_scale: Task t, counted from 1, learns at lr × lr_scale^t.
        warmup_lr: Where a task's warm-up starts.
        min_lr: Where its cosine ends.
        warmup_epochs: The length of the warm-up.
        lr_by_step: Change the rate at every step, which suits few epochs. Otherwise it changes by epoch.
        weight_decay: AdamW's, on all matrices but the positions and the class token.
        epochs: Epochs of each task.
        scan: The selective scan's back end. With null, the one in $CL_LIGHTNING_SCAN, or else the first that works.
    """

    backbone = "vim"
    headline_scores = ("aa", "aia", "fm")

    def __init__(
        self,
        pretrained: str | None = "official",
        width: PositiveInt = 384,
        depth: PositiveInt = 24,
        patch_size: PositiveInt = 16,
        image_size: PositiveInt = 224,
        states: PositiveInt = 16,
        augmentation: Augmentation = Augmentation(),  # noqa: B008
        lr: NonNegativeFloat = 1e-4,
        lr_scale: PositiveFloat = 0.5,
        warmup_lr: NonNegativeFloat = 1e-5,
        min_lr: NonNegativeFloat = 1e-5,
        warmup_epochs: NonNegativeFloat = 5,
        lr_by_step: bool = False,
        weight_decay: NonNegativeFloat = 0.1,
        epochs: PositiveInt = 40,
        scan: back_ends.Name | None = None,
    ) -> None:
        super().__init__(int(epochs))
        if image_size % patch_size:
            raise InputError(f"--model.image_size {image_size} is no multiple of --model.patch_size {patch_size}.")
        sizes = {"width": width, "depth": depth, "patch_size": patch_size, "image_size": image_size, "states": states}
        self.sizes = {name: int(size) for name, size in sizes.items()}
        self.source = None if pretrained is None else weights.source_of(pretrained, width)
        self.transform = Transform(int(image_size), augmentation)
        self.lr, self.lr_scale, self.weight_decay = float(lr), float(lr_scale), float(weight_decay)
        self.warmup_lr, self.min_lr = float(warmup_lr), float(min_lr)
        self.warmup_epochs, self.lr_by_step = float(warmup_epochs), lr_by_step
        self.scan = scan
        self._hash: dict[str, str] = {}

    def build(self) -> None:
        if self.data.origin:
            raise InputError(f"{self.data.origin.folder} holds features, but Vim learns from images.")
        self.transform.framing = self.data.framing
        back_ends.choose(self.ranks.device, self.scan, training=self.trainer.state.fn == "fit")
        self._is_old_in_loss = any(mechanism.adds_old_classes for mechanism in self.mechanisms)
        self.network = Vim(len(self.scenario.classes), **self.sizes)
        if self.trainer.state.fn != "fit":  # the run's checkpoint has every weight
            return
        self._refuse_lone_classes()
        if self.source and not self.parent:
            weights.load_weights(self.network, path := weights.find(self.source), with_head=False)
            self._hash = {"sha256": file_sha256(path)}

    def on_fit_start(self) -> None:
        if self.warmup_epochs >= self.epochs:
            log.warning("The warm-up takes all epochs, so --model.lr is never reached. Lower --model.warmup_epochs.")
        if not self.source and not self.parent:
            log.info("Vim starts from random weights, since model.pretrained is null.")

    def _refuse_lone_classes(self) -> None:
        for task in range(self.first_task, len(self.scenario)):
            if len(self.data.task_labels(task)) == 1 and not self._is_old_in_loss:
                way_out = (
                    "Add images of a second class, new or known, to the folder."
                    if self.parent
                    else "Change --data.increment or --data.base_classes, or replay with er.yaml or lucir.yaml."
                )
                raise InputError(
                    f"Task {task + 1} has one class, and Vim learns by telling a task's classes apart. {way_out}"
                )

    def describe(self) -> dict[str, str]:
        model = "Vim, " + ", ".join(f"{name} {size}" for name, size in self.sizes.items())
        names = {"model": model, "pretrained": Path(self.source).name if self.source else "none"}
        return names | described(self.transform.framing) | self._hash

    def prepare(self, samples: Samples) -> ImageDataset:
        return ImageDataset(checked(samples.items, self.ranks), self.transform)

    def augmented(self, inputs: Inputs, *purpose: object) -> ImageDataset:
        return replace(cast(ImageDataset, inputs), seed=self.generator("augment", *purpose).initial_seed())

    def forward(self, inputs: Tensor) -> Output:
        output = self.network(inputs, keep_systems=self.training)
        return output._replace(logits=output.logits[:, : self.new_labels.stop])

    def copy_weights(self) -> dict[str, Tensor]:
        return {name: weight.clone() for name, weight in self.network.state_dict().items()}

    @torch.no_grad()
    def apply_to(self, inputs: Inputs, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return these rows' features and logits over all classes, later ones too, on every rank."""
        batches = (inputs[each].to(self.device) for each in rows[self.ranks.mine].split(self.data.batch_size))
        outputs = [self.network(batch, keep_systems=False)[:2] for batch in batches]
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
        groups = param_groups_weight_decay(
            self, self.weight_decay, no_weight_decay_list=("network.pos_embed", "network.cls_token")
        )
        lr = self.lr * self.lr_scale ** (self.task + 1)
        # Under mixed precision, Lightning can neither clip a fused optimizer's gradients nor show them unscaled.
        optimizer = torch.optim.AdamW(groups, lr, fused=self.trainer.precision == "32-true")
        warm_up: dict[str, Any] = {"warmup_t": self.warmup_epochs, "warmup_lr_init": self.warmup_lr}
        # There is one cycle, so its decay changes nothing. It keeps timm from warning about a single epoch.
        self._rates = CosineLRScheduler(optimizer, self.epochs, self.min_lr, cycle_decay=0, **warm_up)
        return optimizer

    def on_train_batch_start(self, batch: Batch, batch_index: int) -> None:
        """The rate follows from the place in the task alone, so a resumed run needs no state for it."""
        progress = batch_index / self.trainer.num_training_batches if self.lr_by_step else 0.0
        self._rates.step(cast(int, self.epoch + progress))
