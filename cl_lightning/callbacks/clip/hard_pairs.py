"""RAPF's hinge between old and new classes with similar names (arXiv 2407.14143)."""

import torch
from jsonargparse.typing import NonNegativeFloat, PositiveInt
from torch import Tensor

from cl_lightning.callbacks.clip.gaussian_replay import GaussianReplay
from cl_lightning.clip import ClipModule
from cl_lightning.tasks import Mechanism, Step


def hard_pairs(text: Tensor, new_labels: range, distance: float) -> Tensor:
    """Return a row (old label, new label) for each pair whose unit text features lie closer than `distance`."""
    pairs = (torch.cdist(text[: new_labels.start], text[new_labels.start : new_labels.stop]) < distance).nonzero()
    pairs[:, 1] += new_labels.start
    return pairs


def hinge(cosines: Tensor, pairs: Tensor, margin: float) -> Tensor:
    """Return how far each row falls short of being `margin` nearer its old class's text than the new one's."""
    own, rival = cosines.gather(1, pairs).unbind(1)
    return (rival - own + margin).relu()


class HardPairs(Mechanism[ClipModule]):
    """Pushes samples of an old class away from the text of each new class that is easily taken for it.

    Args:
        distance: Classes whose unit text features lie closer than this are a hard pair.
        samples: Gaussian samples of the old class, for each pair and step.
        margin: The hinge's margin, in cosine.
    """

    title = "hard pairs"

    def __init__(
        self, distance: NonNegativeFloat = 0.55, samples: PositiveInt = 40, margin: NonNegativeFloat = 0.1
    ) -> None:
        self.distance, self.samples, self.margin = float(distance), int(samples), float(margin)

    def on_build(self, module: ClipModule) -> None:
        self._replay = module.needed(GaussianReplay, by=self)

    def on_epoch_begin(self, module: ClipModule) -> None:
        pairs = hard_pairs(module.text.cpu(), module.new_labels, self.distance)
        self._pairs = pairs.repeat_interleave(self.samples, dim=0)
        self._generator = module.generator("hard pairs")

    def loss(self, module: ClipModule, step: Step) -> dict[str, Tensor]:
        if not len(self._pairs):
            return {}
        batch = module.shard(self._replay.draw(self._pairs[:, 0], self._generator), self._pairs.to(module.device))
        return {"hard_pairs": batch.mean(hinge(module.cosines(module.fmm(batch.inputs)), batch.labels, self.margin))}
