"""A finished CLIP model, with its FMM folded into one matrix."""

from typing import Any

from torch import Tensor

from cl_lightning.clip.fmm import FeatureModulation, LowRank
from cl_lightning.frozen.classifier import TEXT_COSINE, FrozenClassifier


class ClipClassifier(FrozenClassifier):
    @staticmethod
    def head_of(settings: dict[str, Any], state: dict[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        fmm = FeatureModulation(state["text"].shape[1], settings["alphas"])
        if "fmm.current.up" in state:
            fmm.current = LowRank(*state["fmm.current.up"].shape)
        fmm.load_state_dict({name.removeprefix("fmm."): tensor for name, tensor in state.items() if name != "text"})
        return TEXT_COSINE, {"map": fmm.matrix(), "text": settings["logit_scale"] * state["text"]}
