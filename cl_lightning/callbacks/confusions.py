"""Which classes are taken for which."""

from collections import Counter
from typing import Any

from lightning import Trainer
from tabulate import tabulate

from cl_lightning.escaping import for_markdown
from cl_lightning.tasks import Batch, TaskModule
from cl_lightning.tasks.loop import LeanCallback

PAIRS = 10


class Confusions(LeanCallback):
    """Shows the commonest mistakes after each task. It counts the pairs that occur, not all that could."""

    def on_validation_epoch_start(self, trainer: Trainer, module: Any) -> None:
        self._counts = Counter[tuple[int, int]]()

    def on_validation_batch_end(self, trainer: Trainer, module: Any, logits: Any, batch: Batch, *_: Any) -> None:
        self._counts.update(zip(batch.labels.tolist(), logits.argmax(1).tolist(), strict=True))

    def on_validation_epoch_end(self, trainer: Trainer, module: TaskModule) -> None:  # type: ignore[override]
        images, mistakes = Counter[int](), []
        for (label, guess), count in sum(module.ranks.gathered(self._counts), Counter()).items():
            images[label] += count
            mistakes += [(-count, label, guess)] * (label != guess)
        names = module.scenario.classes
        rows = [
            [for_markdown(names[label]), for_markdown(names[guess]), f"{-count} of {images[label]}"]
            for count, label, guess in sorted(mistakes)[:PAIRS]
        ]
        table = tabulate(rows, ["Class", "Taken for", "Images"], "github", disable_numparse=True) if rows else "None."
        module.show("confused_classes", f"After task {module.task + 1}:\n\n{table}")
