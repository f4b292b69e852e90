"""The old model, which all mechanisms that distil share."""

from copy import deepcopy
from typing import Any

import torch
from lightning import LightningModule, Trainer
from torch import Tensor, nn

from cl_lightning.finetune import FineTuneModule
from cl_lightning.tasks import Mechanism, Step


class Snapshot(Mechanism[FineTuneModule]):
    """Keeps the network as the last task left it, and runs it at most once a step, however many ask."""

    title = ""
    saved = ("weights",)

    def __init__(self) -> None:
        self.weights: dict[str, Tensor] = {}
        self._network: nn.Module | None = None
        self._latest: Any = None

    def on_task_start(self, module: FineTuneModule) -> None:
        self.weights = module.copy_weights() if module.task else {}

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
