"""A finished Vim, from pixels to probabilities."""

from collections.abc import Generator, Sequence
from typing import Any

import torch
from torch import Tensor

from cl_lightning.data.framing import framing_of
from cl_lightning.data.pipeline import PROBABILITIES, DecodedBatches, Encoded, in_turn
from cl_lightning.finetune.augmentation import Augmentation, Transform, normalised
from cl_lightning.tasks.samples import ImageRef
from cl_lightning.vim.network import CosineHead, Vim
from cl_lightning.vim.scan import back_ends

SIZES = ("width", "depth", "patch_size", "image_size", "states")
CPU_TOKENS = 400  # in a batch
ACCELERATOR_BATCH = 64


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

    def __init__(self, description: dict[str, Any], tensors: dict[str, Tensor], device: torch.device) -> None:
        sizes, self.device = description["network"], device
        self.transform = Transform(
            sizes["image_size"], Augmentation(scoring_crop=description["scoring_crop"]), framing_of(description)
        )
        self.network = Vim(len(description["classes"]), **sizes)
        if "head.scale" in tensors:
            self.network.head = CosineHead(self.network.get_parameter("head.weight"), 1)
        self.network.load_state_dict(tensors)
        self.network.to(device).eval()
        back_ends.choose(device, training=False)

    def _probabilities(self, pixels: Tensor) -> dict[str, Tensor]:
        return {PROBABILITIES: self.network(normalised(pixels.to(self.device)), keep_systems=False).logits.softmax(1)}

    def run_over(self, images: Sequence[ImageRef]) -> Generator[Encoded, None, None]:
        size = max(1, CPU_TOKENS // self.network.pos_embed.shape[1]) if self.device.type == "cpu" else ACCELERATOR_BATCH
        return in_turn(self._probabilities, DecodedBatches(images, size, self.transform.cut), self.device)
