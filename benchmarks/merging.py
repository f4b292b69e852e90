"""What token merging and smaller inputs cost in accuracy, on training images alone. The cache makes it resumable.

python benchmarks/merging.py CLASS_FOLDERS [--model NAME] [--settings '[[224, null], [224, 6]]'] [--images 40]
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from jsonargparse import auto_cli
from tabulate import tabulate

from cl_lightning.data.images import FileImage
from cl_lightning.encoders import Encoder
from cl_lightning.heads import DeepHead
from cl_lightning.heads.head import Task

SETTINGS = [(224, None), (224, 8), (224, 6), (224, 4), (196, 8), (182, None), (182, 9), (168, None)]


def hits(outputs: dict, labels: torch.Tensor, classes: list[str], is_learnt: torch.Tensor) -> torch.Tensor:
    """Fit the deep head to some rows, without names, and return whether it is right on each of the others."""
    head, features = DeepHead(), torch.cat([*outputs.values()], dim=1)
    head.widths = {name: x.shape[1] for name, x in outputs.items()}
    head.build(len(classes), features.shape[1])
    head.fit(Task(features[is_learnt], labels[is_learnt], classes, is_learnt.nonzero()[:, 0], None, 0))
    return head(features[~is_learnt]).argmax(1) == labels[~is_learnt]


def main(
    folder: Path,
    model: str = "vit_small_patch14_dinov2.lvd142m",
    settings: list[tuple[int, int | None]] = SETTINGS,
    images: int = 40,
    framing: str = "crop",
):
    """Learn half of each class's first `images` and score the rest, then the reverse. Compare with the first setting.

    A setting is an `image_size` and a `merge_from`.
    """
    paths = {each.name: sorted(each.iterdir())[:images] for each in sorted(folder.iterdir())}
    refs = [FileImage(str(path)) for some in paths.values() for path in some]
    labels = torch.tensor([label for label, some in enumerate(paths.values()) for _ in some])
    is_even, table, first = torch.arange(len(refs)) % 2 == 0, [], None
    for size, merge_from in settings:
        encoder = Encoder(model, image_size=size, merge_from=merge_from)
        encoder.framing = framing
        outputs = encoder.encode_images(refs, outputs=DeepHead().outputs(encoder.layers(torch.device("cpu"))))
        right = 100.0 * torch.cat([hits(outputs, labels, [*paths], half) for half in (is_even, ~is_even)])
        first = first or (right, outputs["features"])
        change, cosine = right - first[0], F.cosine_similarity(outputs["features"], first[1]).mean()
        table.append([size, merge_from, right.mean(), change.mean(), change.std() / len(change) ** 0.5, cosine])
    headers = ["Pixels", "merge_from", "Accuracy", "Change", "Its standard error", "Mean cosine"]
    print(tabulate(table, headers, tablefmt="github", floatfmt=("", "", ".1f", "+.1f", ".1f", ".3f")))


if __name__ == "__main__":
    auto_cli(main)
