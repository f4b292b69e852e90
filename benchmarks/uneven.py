"""The deep head where some classes have few images and the others many. It is scored on test images.

python benchmarks/uneven.py FEATURES [--classes 10] [--large 200] [--draws 16]
"""

from pathlib import Path

from draws import Pool, pooled_scores
from jsonargparse import auto_cli
from tabulate import tabulate


def main(features: Path, classes: int = 10, large: int = 200, draws: int = 16, seed: int = 4000):
    """Draw some classes and their training images, again and again, and score all draws together."""
    pool, table, seeds = Pool(features, on_test=True), [], range(seed, seed + draws)
    if pool.text is not None:
        zero_shot = (pool.draw([1] * classes, True, each).zero_shot() for each in seeds)
        table.append(["Zero-shot", "yes", *pooled_scores(zero_shot)[:3]])
    mixes = ((3, 1, 1), (3, 1, large), (3, 5, large), (classes * 4 // 5, 1, large))
    rows = [(f"{n} × {few}, {classes - n} × {many}", [few] * n + [many] * (classes - n), n) for n, few, many in mixes]
    rows.append(("8 to 50", [8 + 42 * n // (classes - 1) for n in range(classes)], 3))
    for is_named in (False,) if pool.text is None else (True, False):
        for name, counts, small in rows:
            fitted = (pool.draw(counts, is_named, each).deep_head() for each in seeds)
            table.append([name, "yes" if is_named else "no", *pooled_scores(fitted, small)[:3]])
    print(tabulate(table, ["Classes × images", "Names", "Accuracy", "Recall", "ECE"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    auto_cli(main)
