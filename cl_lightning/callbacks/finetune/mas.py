"""Memory Aware Synapses (Aljundi et al., 2018)."""

from jsonargparse.typing import NonNegativeFloat, PositiveInt

from cl_lightning.callbacks.finetune.quadratic_penalty import QuadraticPenalty, flat_weights, mean_over_images
from cl_lightning.finetune import FineTuneModule


class Mas(QuadraticPenalty):
    """Eqs. 2 and 3: a parameter matters by the mean size of the gradient of ‖a task's logits‖², summed over tasks.

    Args:
        weight: λ.
        images: Of each task, at most, to take that mean over.
    """

    title = "MAS"

    def __init__(self, weight: NonNegativeFloat = 0.1, images: PositiveInt = 1000) -> None:
        super().__init__(weight)
        self.images = int(images)

    def on_task_end(self, module: FineTuneModule) -> None:
        own = module.task_labels
        sensitivity = mean_over_images(module, self.images, lambda logits, _: logits[own].square().sum(), 1)
        self.importance, self.anchor = self.importance + sensitivity, flat_weights(module)
