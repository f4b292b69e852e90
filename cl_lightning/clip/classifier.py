"""A finished CLIP model, from pixels to probabilities."""

from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cl_lightning.clip.fmm import FeatureModulation, LowRank, cosines
from cl_lightning.data.framing import framing_of
from cl_lightning.data.pipeline import PROBABILITIES, Encoded
from cl_lightning.encoders.encoder import ClipEncoder
from cl_lightning.encoders.tower import FEATURES
from cl_lightning.heads.linear import Head
from cl_lightning.tasks.samples import ImageRef
from cl_lightning.utils.errors import InputError


class ClipClassifier:
    """Runs the image tower, and on it the deep head or the FMM, folded into one matrix."""

    @staticmethod
    def extract(checkpoint: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the description and the tensors that predicting needs, out of a run's checkpoint."""
        settings, state = checkpoint["settings"]["model"]["init_args"], dict(checkpoint["state_dict"])
        encoder = (settings["encoder"] or {}).get("init_args", {})
        weights = checkpoint["results"]["provenance"]["weights"]
        description = {"encoder": encoder | {"sha256": weights.get("sha256")}, "framing": framing_of(weights)}
        if head := checkpoint.get("head"):
            return description | {"head": "deep", "outputs": head["outputs"]}, head["tensors"]
        text = state.pop("text")
        fmm = FeatureModulation(text.shape[1], settings["alphas"])
        if "fmm.current.up" in state:
            fmm.current = LowRank(*state["fmm.current.up"].shape)
        fmm.load_state_dict({name.removeprefix("fmm."): tensor for name, tensor in state.items()})
        tensors = {"map": fmm.matrix(), "text": settings["logit_scale"] * text}
        return description | {"head": "fmm", "outputs": {FEATURES: fmm.width}}, tensors

    def __init__(self, description: dict[str, Any], tensors: dict[str, Tensor], device: torch.device) -> None:
        settings = dict(description["encoder"])
        sha256, encoder = settings.pop("sha256"), ClipEncoder(**settings)
        if sha256 not in (None, encoder.weights.sha256):
            raise InputError(f"The model was learnt on other weights than {encoder.weights} now holds.")
        encoder.framing = framing_of(description)
        self.tower, self.outputs = encoder.tower(device), description["outputs"]
        tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
        is_deep = description["head"] == "deep"
        self.logits: Callable[[Tensor], Tensor]
        self.logits = Head(self.outputs, **tensors).logits if is_deep else partial(_fmm_logits, **tensors)

    def probabilities(self, pixels: Tensor) -> Tensor:
        found = self.tower.run(pixels.to(self.tower.device, non_blocking=True), list(self.outputs))
        return self.logits(torch.cat([found[name].float() for name in self.outputs], dim=1)).softmax(1)

    def run_over(self, images: Sequence[ImageRef]) -> Generator[Encoded, None, None]:
        return self.tower.run_over(images, lambda pixels: {PROBABILITIES: self.probabilities(pixels)})


def _fmm_logits(features: Tensor, map: Tensor, text: Tensor) -> Tensor:
    return cosines(F.linear(features, map), text)
