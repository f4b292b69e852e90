"""SimpleCIL (Zhou et al., arXiv 2303.07338)."""

import torch
import torch.nn.functional as F
from jsonargparse.typing import PositiveFloat
from torch import Tensor

from cl_lightning.heads.head import Head, Task


class SimpleCil(Head):
    """Scores an image by its cosine to each class's prototype, which is the mean of the class's raw features.

    Args:
        scale: What the cosines are multiplied by. It changes the probabilities, and no prediction.
    """

    title = "SimpleCIL"
    sums: Tensor  # which have the prototypes' directions

    def __init__(self, scale: PositiveFloat = 30.0) -> None:
        super().__init__()
        self.scale = float(scale)

    def build(self, classes: int, width: int) -> None:
        self.register_buffer("sums", torch.zeros(classes, width))

    def fit(self, task: Task) -> None:
        self.sums.index_add_(0, task.labels, task.features)

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * F.linear(F.normalize(features), F.normalize(self.sums))
