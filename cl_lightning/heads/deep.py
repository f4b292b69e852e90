"""The deep head, on outputs from inside the encoder. docs/deep-head.md gives the method, which is in neither paper."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jsonargparse.typing import PositiveFloat, PositiveInt
from torch import Tensor

from cl_lightning.heads.deep_fit import MOST_CLASSES, fit_layer
from cl_lightning.heads.head import Head, Task
from cl_lightning.heads.lda import discriminants
from cl_lightning.heads.moments import Moments
from cl_lightning.heads.projection import Projection, project
from cl_lightning.heads.settings import Settings
from cl_lightning.tasks.samples import Layers, places_in_class
from cl_lightning.utils.errors import InputError, some

TOKENS = ("class_10", "class_11", "class_12", "centre_7", "centre_9", "centre_11", "mean_8", "mean_10")
BLOCKS = 12
MOST_FRAMES = 10  # that count as one image. A longer scene, such as a video, shows more than one image does.
ROWS_AT_ONCE = 4096  # of one class


def unit_parts(inputs: Tensor, widths: dict[str, int]) -> Tensor:
    """Scale each of the encoder's outputs, which lie side by side, to unit length."""
    return torch.cat([F.normalize(part) for part in inputs.split(list(widths.values()), dim=1)], dim=1)


def by_scene(rows: Tensor, scenes: Tensor) -> Tensor:
    """Average near-identical images, `MOST_FRAMES` at a time. As separate rows they would make the head too sure."""
    _, numbers = scenes.unique(return_inverse=True)
    if numbers.max() + 1 == len(rows):
        return rows
    parts = numbers * len(rows) + places_in_class(numbers, torch.arange(len(rows))) // MOST_FRAMES
    _, parts, sizes = parts.unique(return_inverse=True, return_counts=True)
    return rows.new_zeros(len(sizes), rows.shape[1]).index_add_(0, parts, rows) / sizes[:, None]


def class_rows(task: Task, widths: dict[str, int]) -> Iterator[tuple[int, Tensor]]:
    """Yield each class's rows on the task's device. A large class comes in parts, so that memory does not grow."""
    _, firsts, numbers = np.unique(task.scenes, return_index=True, return_inverse=True)
    order = torch.from_numpy(firsts[numbers]).argsort(stable=True)  # each scene's images follow its first one
    labels = task.labels[order]
    for label in labels.unique().tolist():
        for part in order[labels == label].split(ROWS_AT_ONCE):
            yield label, by_scene(unit_parts(task.features[part], widths), task.scenes[part]).to(task.device)


class DeepHead(Head):
    """Adds each task's images to the classes' moments, and fits one linear layer anew from those alone.

    So it depends on which images were learnt, and not on when. Class names are a prior, where the encoder has text.

    Args:
        tokens: What it reads beside the final features: the class token, or the mean of all patch tokens or of the
            central ones, after a block. The numbers are for twelve blocks, and are stretched to an encoder's depth.
        rank: Directions kept of each class's own covariance.
        shrinkage: The common covariance gets this × width / images of its diagonal added.
    """

    title = "Deep head"
    saved = ("counts", "means", "factors", "panels")
    uses_text = True
    most_classes = MOST_CLASSES
    settings = Settings()
    weight: Tensor
    bias: Tensor

    def __init__(self, tokens: Sequence[str] = TOKENS, rank: PositiveInt = 64, shrinkage: PositiveFloat = 0.3) -> None:
        super().__init__()
        if odd := [name for name in tokens if not re.fullmatch(r"(class|mean|centre)_([1-9]|1[0-2])", name)]:
            raise InputError(f"The deep head reads class_n, mean_n or centre_n for n from 1 to 12, not {some(odd)}.")
        self.tokens, self.rank, self.shrinkage = list(tokens), int(rank), float(shrinkage)
        self.counts, self.means, self.factors, self.panels = vars(Moments()).values()

    def outputs(self, layers: Sequence[Layers]) -> list[str]:
        names = []
        for prefix, depth, kinds in layers:
            tokens = [token.split("_") for token in self.tokens if depth]
            inner = [f"{kind}_{max(1, round(int(n) * depth / BLOCKS))}" for kind, n in tokens if kind in kinds]
            names += [prefix + name for name in dict.fromkeys(["features", *inner])]
        return names

    def build(self, classes: int, width: int) -> None:
        self.register_buffer("weight", torch.zeros(classes, width))
        self.register_buffer("bias", torch.zeros(classes))
        if not self.describe()["inner_tokens"]:
            self.title = "Deep head without inner tokens"

    def projection(self, moments: Moments, text: Tensor | None) -> Projection:
        found = discriminants(moments, list(self.widths.values()), self.shrinkage)
        text = torch.zeros(len(moments.counts), 0) if text is None else text
        return project(moments, found, text.to(found.weight), self.settings)

    def fit(self, task: Task) -> None:
        moments = Moments(self.counts, self.means, self.factors, self.panels).to(task.device)
        moments.add(class_rows(task, self.widths), self.rank)
        self.counts, self.means, self.factors, self.panels = vars(moments.to(self.weight.device)).values()
        if len(task.classes) == 1:
            return
        order = sorted(range(len(task.classes)), key=task.classes.__getitem__)  # so that no sample depends on the tasks
        seen = self.projection(moments.in_order(order), None if task.text is None else task.text[order])
        weight, bias = fit_layer(seen, self.settings, task.seed)
        self.weight[order], self.bias[order] = weight.cpu(), bias.cpu()
        if not (self.weight.isfinite().all() and self.bias.isfinite().all()):
            raise InputError("The deep head's weights are not finite. Try a higher --model.head.shrinkage.")

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(unit_parts(features, self.widths), self.weight, self.bias)

    def describe(self) -> dict[str, Any]:
        return {"inner_tokens": [name for name in self.widths if not name.endswith("features")]}
