"""Logit adjustment for the uneven classes of an epoch (Menon et al., 2021). It is not in HDSD's paper."""

import torch
from torch import Tensor

from cl_lightning.callbacks.clip.gaussian_replay import GaussianReplay
from cl_lightning.tasks import Mechanism, TaskModule


def log_prior(old_classes: int, replayed: int, images: Tensor) -> Tensor:
    """Return the log of each seen class's samples in an epoch: its `images`, and an old one's share of `replayed`."""
    return (images + torch.where(torch.arange(len(images)) < old_classes, replayed / max(old_classes, 1), 0)).log()


class PriorCorrection(Mechanism[TaskModule]):
    """Adds the log of each class's samples per epoch to its logit, in training only.

    An epoch shows a new class many more times than an old one, and plain cross-entropy learns that bias. With the
    prior already in the logits, the model has no reason to. Without replay, the old classes' prior is zero, so they
    drop out of the loss.
    """

    title = ""

    def on_epoch_begin(self, module: TaskModule) -> None:
        replay = module.mechanism(GaussianReplay)
        images = module.data.task_images().labels.bincount(minlength=module.new_labels.stop)
        self._prior = log_prior(module.new_labels.start, replay.samples if replay else 0, images).to(module.device)

    def adjust_logits(self, module: TaskModule, logits: Tensor) -> Tensor:
        return logits + self._prior
