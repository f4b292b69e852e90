"""Experience Replay (Chaudhry et al., arXiv 1902.10486)."""

import torch
from jsonargparse.typing import PositiveInt
from torch import Tensor

from cl_lightning.callbacks.finetune.rehearsal import Rehearsal
from cl_lightning.finetune import FineTuneModule
from cl_lightning.tasks import Batch


def reservoir(seen: int, new: int, size: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return the places of the memory and of `new` images to keep, so that all images ever seen are equally likely."""
    chosen = torch.randperm(seen + new, generator=generator)[:size]
    newcomers = chosen[chosen >= seen] - seen
    return torch.randperm(min(seen, size), generator=generator)[: len(chosen) - len(newcomers)], newcomers


class Er(Rehearsal):
    """Adds random exemplars to each batch, whose cross-entropy then covers all classes seen.

    The memory is a reservoir sample. A task's images enter it once, at the task's end, however many epochs it had.

    Args:
        size: Exemplars kept.
        batch_size: Exemplars in a step. With null, as many as new images.
    """

    title = "ER"
    saved = (*Rehearsal.saved, "seen")
    adds_old_classes = True

    def __init__(self, size: PositiveInt = 2000, batch_size: PositiveInt | None = None) -> None:
        super().__init__(size)
        self.batch_size, self.seen = batch_size, 0

    def extra_samples(self, module: FineTuneModule, batch_index: int) -> Batch | None:
        return self.batch(
            module, self.draw(module, self.batch_size or module.data.batch_size, batch_index), batch_index
        )

    def on_task_end(self, module: FineTuneModule) -> None:
        new = len(module.data.task_images().rows)
        self.keep(module, *reservoir(self.seen, new, self.size, module.generator("reservoir")))
        self.seen += new
