"""A finished Vim, from pixels to probabilities."""

from collections.abc import Generator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cl_lightning.data.framing import framing_of
from cl_lightning.data.pipeline import PROBABILITIES, DecodedBatches, Encoded, in_turn
from cl_lightning.finetune.augmentation import Augmentation, Transform, normalised
from cl_lightning.finetune.cosine_head import CosineHead
from cl_lightning.tasks.samples import ImageRef
from cl_lightning.vim.network import Vim
from cl_lightning.vim.scan import back_ends

SIZES = ("width", "depth", "patch_size", "image_size", "states")
CPU_TOKENS = 400  # in a batch
ACCELERATOR_BATCH = 64


class _SeenLogits(nn.Module):
    """A checkpoint of an earlier task has outputs for later classes too, which are left out."""

    def __init__(self, network: Vim, classes: int) -> None:
        super().__init__()
        self.network, self.classes = network, classes

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images, keep_systems=False).logits[:, : self.classes]


class VimClassifier:
    """Cuts images as its run did for scoring, and runs the network in float32."""

    @staticmethod
    def extract(checkpoint: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the description and the tensors that predicting needs, out of a run's checkpoint."""
        settings = checkpoint["settings"]["model"]["init_args"]
        sizes, crop = {name: settings[name] for name in SIZES}, settings["augmentation"]["scoring_crop"]
        tensors = {name.removeprefix("network."): tensor for name, tensor in checkpoint["state_dict"].items()}
        framing = framing_of(checkpoint["results"]["provenance"]["weights"])
        return {"network": sizes, "scoring_crop": crop, "framing": framing}, tensors

    @staticmethod
    def restore(description: dict[str, Any], tensors: dict[str, Tensor]) -> nn.Module:
        """Return the network on the CPU and in evaluation mode, from normalised images to the seen classes' logits."""
        with torch.random.fork_rng(devices=[]):  # its initial weights are random
            network = Vim(len(tensors["head.weight"]), **description["network"])
        if "head.scale" in tensors:
            network.head = CosineHead(network.get_parameter("head.weight"), 1)
        network.load_state_dict(tensors)
        return _SeenLogits(network, len(description["classes"])).eval()

    def __init__(self, description: dict[str, Any], tensors: dict[str, Tensor], device: torch.device) -> None:
        size, patch_size = (description["network"][name] for name in ("image_size", "patch_size"))
        self.transform = Transform(
            size, Augmentation(scoring_crop=description["scoring_crop"]), framing_of(description)
        )
        self.network, self.device = self.restore(description, tensors).to(device), device
        tokens = (size // patch_size) ** 2 + 1
        self.batch_size = max(1, CPU_TOKENS // tokens) if device.type == "cpu" else ACCELERATOR_BATCH
        back_ends.choose(device, training=False)

    def _probabilities(self, pixels: Tensor) -> dict[str, Tensor]:
        return {PROBABILITIES: self.network(normalised(pixels.to(self.device))).softmax(1)}

    def run_over(self, images: Sequence[ImageRef]) -> Generator[Encoded]:
        return in_turn(self._probabilities, DecodedBatches(images, self.batch_size, self.transform.cut), self.device)
