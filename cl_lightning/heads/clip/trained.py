"""What the heads that train by gradient descent on CLIP's outputs share."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from cl_lightning.encoders import Encoder
from cl_lightning.heads.head import Head, Task
from cl_lightning.utils.errors import InputError

LOG_SCALE = 4.6052  # the logarithm of CLIP's logit scale
_KINDS = ("", "blurry ", "black and white ", "low contrast ", "high contrast ", "bad ", "good ")
_LOOKS = (*((kind, "") for kind in _KINDS), ("", "small "), ("", "big "))
# The 18 that CLIP's authors give for CIFAR. Training uses the first.
TEMPLATES = [f"a {kind}photo of {article} {size}{{}}." for article, (kind, size) in product(("a", "the"), _LOOKS)]


def affine(x: Tensor, mapping: Tensor) -> Tensor:
    """The last row of `mapping` is its bias, so that a sum of maps is the map of their sum."""
    weight, bias = mapping.split([len(mapping) - 1, 1])
    return x @ weight + bias


def new_map(width: int, generator: torch.Generator, has_new_class: bool) -> Tensor:
    """Draw an `affine` map as `nn.Linear` would. More images of known classes start from zero, and so add no noise."""
    bound = width**-0.5 if has_new_class else 0
    return torch.empty(width + 1, width).uniform_(-bound, bound, generator=generator)


def ensemble(texts: Tensor) -> Tensor:
    """Return the unit mean of the unit features of each class's texts, given as (classes, texts, width)."""
    return F.normalize(F.normalize(texts, dim=2).mean(1))


def diagonal_loss(logits: Tensor) -> Tensor:
    """The cross-entropy of each row with its own column. Other rows of the same class count as negatives."""
    return -logits.log_softmax(1).diagonal().mean()


def pair_loss(logits: Tensor) -> Tensor:
    """CLIP's contrastive loss, over the rows and over the columns."""
    return (diagonal_loss(logits) + diagonal_loss(logits.T)) / 2


def trainable(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, copy=True).requires_grad_()


class TrainedHead(Head):
    """Each task has its own optimizer: SGD with momentum, whose rate falls to zero along a cosine, epoch by epoch."""

    needs_encoder = needs_text = uses_text = True
    tasks: int  # that it has learnt

    def __init__(self, epochs: int, batch_size: int, lr: float, weight_decay: float) -> None:
        super().__init__()
        self.epochs, self.batch_size = int(epochs), int(batch_size)
        self.lr, self.weight_decay = float(lr), float(weight_decay)
        self.tasks = 0

    def start(self, task: Task) -> tuple[Tensor, torch.Generator]:
        """Count the task. Return the classes' texts as (classes, templates, width), and the task's random numbers."""
        self.tasks += 1
        prompts = [template.replace("{}", name) for name in task.names for template in TEMPLATES]
        texts = cast(Encoder, task.encoder).encode_texts(prompts).unflatten(0, (-1, len(TEMPLATES)))
        return texts, torch.Generator().manual_seed(hash((task.seed, self.tasks)) % 2**32)

    @torch.enable_grad()
    def descend(
        self, parameters: Sequence[Tensor], loss: Callable[[Tensor], Tensor], images: int, generator: torch.Generator
    ) -> None:
        """Minimise the `loss` of batches, which it is given as rows."""
        optimizer = torch.optim.SGD(parameters, self.lr, momentum=0.9, weight_decay=self.weight_decay)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.epochs)
        for _ in range(self.epochs):
            for rows in torch.randperm(images, generator=generator).split(self.batch_size):
                optimizer.zero_grad()
                loss(rows).backward()
                optimizer.step()
            schedule.step()
        if not all(each.isfinite().all() for each in parameters):
            raise InputError(f"{self.title}'s weights are not finite. Try a lower --model.head.lr.")
