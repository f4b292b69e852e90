"""The old model, which all mechanisms that distil share."""

from copy import deepcopy
from typing import Any

import torch
from lightning import LightningModule, Trainer
from torch import Tensor, nn

from cl_lightning.callbacks.finetune.best_epoch import BestEpoch
from cl_lightning.callbacks.finetune.er import Er
from cl_lightning.callbacks.finetune.ewc import Ewc
from cl_lightning.callbacks.finetune.mas import Mas
from cl_lightning.callbacks.finetune.si import Si
from cl_lightning.callbacks.finetune.xder import XDer
from cl_lightning.finetune import FineTuneModule
from cl_lightning.tasks import Mechanism, Step

# These never ask for the old model. Any other mechanism may, at any step, and so may a subclass of these.
NOT_DISTILLING = (BestEpoch, Er, Ewc, Mas, Si, XDer)


class Snapshot(Mechanism[FineTuneModule]):
    """Keeps the network as the last task left it, and runs it at most once a step, however many ask."""

    title = ""
    saved = ("weights",)

    def __init__(self) -> None:
        self.weights: dict[str, Tensor] = {}
        self._network: nn.Module | None = None
        self._latest: Any = None

    def on_task_start(self, module: FineTuneModule) -> None:
        is_wanted = any(each is not self and type(each) not in NOT_DISTILLING for each in module.mechanisms)
        self.weights = module.copy_weights() if module.task and is_wanted else {}

    @torch.no_grad()
    def output(self, module: FineTuneModule, step: Step) -> Any:
        """Return what the old model makes of `step.whole`, mixed and augmented as the new one saw it."""
        if self._network is None:
            self._network = deepcopy(module.network).requires_grad_(False).eval()
            self._network.load_state_dict(self.weights, assign=True)
        if self._latest is None:
            self._latest = self._network(step.whole.inputs)
        return self._latest

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: Tensor) -> None:
        self._latest = None

    def on_task_end(self, module: FineTuneModule) -> None:
        self.weights, self._network = {}, None
