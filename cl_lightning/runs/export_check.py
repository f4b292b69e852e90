"""Makes sure that what a run scores is what it predicts and exports."""

import logging
from contextlib import suppress
from typing import Any

import torch
from lightning import LightningModule, Trainer
from torch import Tensor

from cl_lightning.runs.formats import MISFITS, classifier_of
from cl_lightning.tasks import Batch, loop
from cl_lightning.tasks.loop import LeanCallback
from cl_lightning.utils.errors import InputError

ROWS = 16
TOLERANCE = 0.01  # relative to the spread of an image's logits
log = logging.getLogger(__name__)


def is_close(found: Tensor, expected: Tensor) -> bool:
    """Compare logits up to rounding. Classes that cannot be predicted may have any very low one."""
    found, expected = (x.float().log_softmax(1).clamp(min=-1000) for x in (found, expected))
    spread = (expected - expected.mean(1, keepdim=True)).norm()
    return bool((found - expected).norm() <= TOLERANCE * spread + 1e-3)


class ExportCheck(LeanCallback):
    """Runs the model as `predict` would restore it, on some of the rows that are scored after the first and last task.

    A hook or a mechanism can change the logits in a way that no checkpoint holds. The checkpoint then says so.
    """

    def __init__(self) -> None:
        self.is_exportable, self._has_checked = True, False

    def on_validation_batch_end(self, trainer: Trainer, module: Any, logits: Any, batch: Batch, index: int) -> None:  # type: ignore[override]
        if index or not self.is_exportable or (self._has_checked and module.task + 1 < len(module.scenario)):
            return
        checkpoint, rows = loop.checkpoint_of(trainer), slice(None, None, len(logits) // ROWS + 1)
        is_same = True
        checkpoint["state_dict"] = {name: tensor.cpu() for name, tensor in checkpoint["state_dict"].items()}
        if checkpoint["backbone"] and len(logits):
            self._has_checked, inputs = True, batch.inputs[rows]
            scored = logits[rows] if trainer.precision == "32-true" else module(inputs)[1]  # which is in float32 here
            with suppress(InputError, *MISFITS), torch.random.fork_rng(devices=[]):  # `predict` will name that cause
                classifier = classifier_of(checkpoint["backbone"])
                description, tensors = classifier.extract(checkpoint)
                network = classifier.restore(description | {"classes": checkpoint["results"]["classes"]}, tensors)
                is_same = False
                with suppress(Exception):  # a user's head may fail in any way without its run's state
                    is_same = is_close(network.to(module.device)(inputs)[:, : scored.shape[1]], scored)
        self.is_exportable, self._has_checked = module.ranks.all_gather_object((is_same, self._has_checked))[0]
        if not self.is_exportable:
            log.warning("The scored logits are not those of the saved model, so it will neither predict nor export.")

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["is_exportable"] = self.is_exportable
