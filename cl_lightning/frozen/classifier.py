"""A finished model on a frozen encoder, from pixels to probabilities."""

from collections.abc import Generator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cl_lightning.data.framing import framing_of
from cl_lightning.data.pipeline import PROBABILITIES, Encoded
from cl_lightning.encoders.settings import restore as restore_encoder
from cl_lightning.encoders.table import cached_outputs
from cl_lightning.heads import Head
from cl_lightning.tasks.samples import ImageRef
from cl_lightning.utils.classes import find_class

ENCODER = {"class_path": "cl_lightning.encoders.Encoder", "init_args": {}}
TEXT_COSINE = {"class_path": "cl_lightning.heads.TextCosine"}


class FrozenClassifier:
    """Runs the encoder, and the run's own head on its outputs."""

    @staticmethod
    def head_of(settings: dict[str, Any], state: dict[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the head's settings and tensors, out of the module's."""
        tensors = {name.removeprefix("head."): tensor for name, tensor in state.items() if name != "text"}
        return settings["head"] or TEXT_COSINE, tensors

    @classmethod
    def extract(cls, checkpoint: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the description and the tensors that predicting needs, out of a run's checkpoint."""
        settings, weights = checkpoint["settings"]["model"]["init_args"], checkpoint["results"]["provenance"]["weights"]
        head, tensors = cls.head_of(settings, checkpoint["state_dict"])
        description = {"encoder": (settings["encoder"] or ENCODER) | {"sha256": weights.get("sha256")}}
        description |= {"framing": framing_of(weights), "outputs": checkpoint["outputs"], "head": head}
        description["encoding_version"] = checkpoint["results"]["provenance"]["encoding_version"]
        return description | {"logits": len(checkpoint["results"]["classes"])}, tensors

    @staticmethod
    def restore(description: dict[str, Any], tensors: dict[str, Tensor]) -> nn.Module:
        """Return the head, on the CPU and in evaluation mode."""
        settings = description["head"]
        head = find_class(settings["class_path"], Head)(**settings.get("init_args", {}))  # type: ignore[type-abstract]
        head.widths = description["outputs"]
        head.build(description["logits"], sum(head.widths.values()))
        head.load_state_dict(tensors)
        return head.eval()

    def __init__(self, description: dict[str, Any], tensors: dict[str, Tensor], device: torch.device) -> None:
        self.head, self.outputs = self.restore(description, tensors).to(device), list(description["outputs"])
        encoder = restore_encoder(description["encoder"])
        if sha256 := description["encoder"]["sha256"]:
            encoder.expect(sha256)
        encoder.framing, encoder.version = framing_of(description), description.get("encoding_version", 1)
        self.tower, self.classes = encoder.tower(device), len(description["classes"])
        self.caches = encoder.caches(self.outputs, device)
        for cache in self.caches.values():
            cache.patience = 0.02  # encoding an image takes about as long

    def probabilities(self, pixels: Any) -> Tensor:
        return self._classify(self.tower.run(pixels, self.outputs))

    def _classify(self, found: dict[str, Tensor]) -> Tensor:
        logits = self.head(torch.cat([found[name].float().flatten(1) for name in self.outputs], dim=1))
        return logits[:, : self.classes].softmax(1)

    @torch.no_grad()
    def _from_cache(self, image: ImageRef) -> dict[str, Tensor] | None:
        """The head gets as many rows as a batch always has, so that the result is the same to the last bit."""
        if not (found := cached_outputs(image, self.caches)):
            return None
        rows = min(part.cpu_batch for part in self.tower.parts)
        return {PROBABILITIES: self._classify({name: x.expand(rows, -1) for name, x in found.items()})[0]}

    def run_over(self, images: Sequence[ImageRef]) -> Generator[Encoded]:
        return self.tower.run_over(images, lambda pixels: {PROBABILITIES: self.probabilities(pixels)}, self._from_cache)
