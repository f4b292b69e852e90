"""Class means that more images can be added to."""

import torch
from torch import Tensor, nn


class ClassMeans(nn.Module):
    """A class without images has the mean zero."""

    sums: Tensor
    counts: Tensor

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.register_buffer("sums", torch.zeros(classes, width))
        self.register_buffer("counts", torch.zeros(classes))

    def add(self, rows: Tensor, labels: Tensor) -> None:
        self.sums.index_add_(0, labels, rows)
        self.counts += labels.bincount(minlength=len(self.counts))

    def forward(self) -> Tensor:
        return self.sums / self.counts.clamp(min=1)[:, None]
