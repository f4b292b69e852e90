"""The deep head where some classes have few images and the others many. It learns from a features folder.

python benchmarks/uneven.py FEATURES [--classes 10] [--large 200] [--draws 16]
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from jsonargparse import auto_cli
from tabulate import tabulate
from torchmetrics.functional.classification import multiclass_calibration_error

from cl_lightning.clip import ClipModule
from cl_lightning.data.sources.features import read_features
from cl_lightning.encoders import Encoder
from cl_lightning.heads import DeepHead
from cl_lightning.heads.head import Task


def scores(logits: torch.Tensor, labels: torch.Tensor, small: int) -> list[float]:
    """Return the accuracy, the small classes' recall and the calibration error over 15 bins, in percent."""
    right = (logits.argmax(1) == labels).double()
    error = multiclass_calibration_error(logits.softmax(1), labels, logits.shape[1])
    return [100 * x.item() for x in (right.mean(), right[labels < small].mean(), error)]


def main(features: Path, classes: int = 10, large: int = 200, draws: int = 16, seed: int = 3000):
    """Draw some classes and their training images, again and again, and score all of their test images together."""
    source = read_features(features)
    train, test, widths = source.train.features(), source.test.features(), source.origin.widths
    encoder = Encoder(*(source.origin.encoder[key] for key in ("model", "pretrained")))
    text = 100 * F.normalize(encoder.encode_texts(ClipModule().prompts(source.classes)))
    widths, table = widths or {"features": train.shape[1]}, []

    def drawn(counts: list[int] | None, is_named: bool, draw: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the test images' logits and labels. Without `counts`, those are zero-shot."""
        generator = torch.Generator().manual_seed(seed + draw)
        chosen = torch.randperm(len(source.classes), generator=generator)[:classes]
        labels, rows = (source.test.labels == chosen[:, None]).nonzero().T
        if counts is None:
            return F.normalize(test[rows, : text.shape[1]]) @ text[chosen].T, labels
        order = torch.randperm(len(train), generator=generator)
        learnt = torch.cat([order[source.train.labels[order] == x][:n] for x, n in zip(chosen, counts, strict=True)])
        its_labels = torch.arange(classes).repeat_interleave(torch.tensor(counts))
        (head := DeepHead()).widths = widths
        head.build(classes, train.shape[1])
        head.fit(
            Task(
                train[learnt],
                its_labels,
                [f"{n:04}" for n in range(classes)],
                learnt,
                text[chosen] if is_named else None,
                draw,
            )
        )
        return head(test[rows]), labels

    def add_row(name: str, counts: list[int] | None, is_named: bool, small: int) -> None:
        logits, labels = map(torch.cat, zip(*(drawn(counts, is_named, draw) for draw in range(draws)), strict=True))
        table.append([name, "yes" if is_named else "no", *scores(logits, labels, small)])

    add_row("Zero-shot", None, True, 3)
    for is_named in (True, False):
        for small, few, many in ((3, 1, 1), (3, 1, large), (3, 5, large), (classes * 4 // 5, 1, large)):
            counts = [few] * small + [many] * (classes - small)
            add_row(f"{small} × {few}, {classes - small} × {many}", counts, is_named, small)
    print(tabulate(table, ["Classes × images", "Names", "Accuracy", "Recall", "ECE"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    auto_cli(main)
