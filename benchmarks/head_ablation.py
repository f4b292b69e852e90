"""What each of the deep head's settings is worth, on held-out training images of some features folders.

python benchmarks/head_ablation.py FEATURES... [--draws 2] [--variants '[{"drift": 0.14}]']
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from draws import Draw, Pool, pooled_scores
from jsonargparse import auto_cli
from tabulate import tabulate

from cl_lightning.heads import DeepHead
from cl_lightning.heads.deep import class_rows, unit_parts
from cl_lightning.heads.deep_fit import fit_layer
from cl_lightning.heads.moments import Moments

WITHOUT = [  # each switches one thing off
    {"noise_ratio": 0.1},
    {"pooled_images": 1e6},
    {"drift": 0},
    {"text_images": 1e-6},
    {"lone_discount": 0},
    {"gains_images": 1e-6},
    {"gains_images": 1e6},
    {"few_decay": 0},
    {"decay": 0},
    {"sharpening": 0},
]


def problems(classes: int) -> list[list[int]]:
    """Return each problem's images a class. A class that has fewer gives all that it has."""
    some, most = min(classes, 10), min(classes, 30)
    even = [[1] * some, [5] * some, [20] * most, [200] * most]
    rising = [8 + 42 * n // (some - 1) for n in range(some)]
    return [*even, rising, [1] * 3 + [200] * (some - 3), [1] * (some - 2) + [200] * 2]


def logits_under(draw: Draw, variants: list[dict[str, int | float]]) -> Iterator[torch.Tensor]:
    """The slow steps of the fit run once, since the variants do not change them."""
    (head := DeepHead()).widths, moments = draw.widths, Moments()
    moments.add(class_rows(draw.task, draw.widths), head.rank)
    seen, rows = head.projection(moments, draw.task.text), unit_parts(draw.scored, draw.widths)
    for variant in variants:
        yield F.linear(rows, *fit_layer(seen, replace(head.settings, **variant), draw.task.seed))


def main(features: list[Path], draws: int = 2, variants: list[dict[str, int | float]] = WITHOUT, seed: int = 0):
    """Print the mean scores over all folders and problems, with names and without, and the worst calibration error."""
    variants, scores = [{}, *variants], defaultdict(list)
    for pool in map(Pool, features):
        for counts in problems(pool.classes):
            for is_named in (False,) if pool.text is None else (False, True):
                drawn = [pool.draw(counts, is_named, seed + n) for n in range(draws)]
                for index, logits in enumerate(zip(*(logits_under(each, variants) for each in drawn), strict=True)):
                    scores[index].append(pooled_scores(zip(logits, (each.labels for each in drawn), strict=True)))
    table = []
    for variant, found in zip(variants, map(torch.tensor, scores.values()), strict=True):
        name = ", ".join(f"{key} = {value:g}" for key, value in variant.items()) or "Defaults"
        table.append([name, *found.mean(0).tolist(), found[:, 2].max()])
    headers = ["Settings", "Accuracy", "Recall", "ECE", "Cross-entropy", "Worst ECE"]
    print(tabulate(table, headers, "github", floatfmt=("", ".1f", ".1f", ".1f", ".3f", ".1f")))


if __name__ == "__main__":
    auto_cli(main)
