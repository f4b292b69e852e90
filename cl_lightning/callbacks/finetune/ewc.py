"""Elastic Weight Consolidation (Kirkpatrick et al., 2017)."""

from jsonargparse.typing import NonNegativeFloat, PositiveInt
from torch import Tensor

from cl_lightning.callbacks.finetune.quadratic_penalty import QuadraticPenalty, flat_weights, mean_over_images
from cl_lightning.finetune import FineTuneModule


def sampled_log_likelihood(logits: Tensor, chance: float) -> Tensor:
    """Return the log-probability of a class drawn from the model's own prediction, by a uniform number."""
    log_p = logits.log_softmax(0)
    return log_p[(log_p.exp().cumsum(0)[:-1] < chance).sum()]


def merge_penalties(
    first: Tensor, first_anchor: Tensor, second: Tensor, second_anchor: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the importance and the anchor of the one penalty whose gradient is the sum of these two's."""
    both = first + second
    return both, second_anchor.lerp(first_anchor, (first / both).nan_to_num())


class Ewc(QuadraticPenalty):
    """Eq. 3: λ/2 Σᵢ Fᵢ (θᵢ − θ*ᵢ)² for each old task, with F the diagonal of its Fisher information.

    The tasks' penalties are kept as one with the same gradient, so that memory does not grow with them.

    Args:
        weight: λ.
        images: Of each task, at most, to estimate F from.
    """

    title = "EWC"

    def __init__(self, weight: NonNegativeFloat = 100.0, images: PositiveInt = 1000) -> None:
        super().__init__(weight / 2)
        self.images = int(images)

    def on_task_end(self, module: FineTuneModule) -> None:
        classes = module.classes_in_loss
        fisher = mean_over_images(module, self.images, lambda x, chance: sampled_log_likelihood(x[classes], chance), 2)
        now = flat_weights(module)
        self.importance, self.anchor = merge_penalties(self.importance, self.anchor, fisher, now)
