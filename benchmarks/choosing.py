"""The deep head's accuracy on several encoders, by images a class. It is scored on held-out training images.

python benchmarks/choosing.py FEATURES... [--images '[1, 5, 20, 1000]'] [--draws 2]
"""

from pathlib import Path
from statistics import mean

from draws import Pool, pooled_scores
from jsonargparse import auto_cli
from tabulate import tabulate

from cl_lightning.heads.deep import TOKENS


def main(
    features: list[Path], images: tuple[int, ...] = (1, 5, 20, 1000), draws: int = 2, tokens: tuple[str, ...] = TOKENS
):
    """Features folders of the same images get the same draws, so their scores can be compared closely."""
    table = []
    for folder in features:
        pool = Pool(folder, tokens=tokens)
        for is_named in (False,) if pool.text is None else (True, False):
            fitted = (
                (pool.draw([n] * pool.classes, is_named, seed).deep_head() for seed in range(draws)) for n in images
            )
            accuracies = [pooled_scores(each).accuracy for each in fitted]
            table.append([folder.name, "yes" if is_named else "no", *accuracies, mean(accuracies)])
    print(tabulate(table, ["Features", "Names", *images, "Mean"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    auto_cli(main)
