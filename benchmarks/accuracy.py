"""The accuracy tables of docs/hdsd.md. An interrupted study goes on where it stopped.

python benchmarks/accuracy.py {paper,ablation,choices} CIFAR100_IMAGES_OR_FEATURES
"""

import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Literal

from jsonargparse import auto_cli
from studies import run, spread
from tabulate import tabulate
from tqdm import tqdm

SETTINGS = ["b0inc5", "b0inc10", "b0inc20", "b50inc5", "b50inc10"]
# Each row is what follows a setting's config: overlays by name, and flags.
PAPER = {
    "HDSD": "",
    "HDSD as printed": "hdsd_as_printed",
    "RAPF": "rapf",
    "Zero-shot": "zero_shot",
}
ABLATION = {
    "Baseline": "no_gfm no_hlm",
    "+ HLM + centre": "no_gfm",
    "+ GFM + sparse": "no_hlm",
    "+ GFM + HLM + centre": "no_sparse_loss",
    "+ GFM + HLM + sparse": "no_centre_loss",
    "All": "",
}
CHOICES = {
    "The defaults": "",
    "As printed": "hdsd_as_printed",
    "No prior correction": "--mechanisms.prior=null",
    "q = 0.9": "--mechanisms.fusion.quantile=0.9",
    "2,000 pseudo-features": "--mechanisms.replay.samples=2000",
    "Milestones 4 and 10": "--model.milestones=[4,10]",
    "Random start": "--model.random_start=true",
    "HLM base 10, rank 1": "--mechanisms.hlm.base=10 --mechanisms.hlm.classes_per_rank=null",
    "HLM base 1, rank 10": "--mechanisms.hlm.base=1 --mechanisms.hlm.classes_per_rank=1",
    "No HLM": "--mechanisms.hlm=null",
    "No fusion": "--mechanisms.fusion=null",
}
STUDIES = {  # rows, and columns
    "paper": (PAPER, {setting: f"cifar100_{setting}" for setting in SETTINGS}),
    "ablation": (ABLATION, {"defaults": "cifar100_b0inc10", "as printed": "cifar100_b0inc10 hdsd_as_printed"}),
    "choices": (CHOICES, {"validation": "cifar100_b0inc10 validation"}),
}


def main(
    study: Literal["paper", "ablation", "choices"],
    root: Path,
    out: Path = Path("runs/accuracy"),
    seeds: int = 3,
    jobs: int = os.cpu_count(),
    only: str = "",
):
    """Print Avg / Last, each as mean ± standard deviation over the seeds.

    Args:
        only: A regular expression that picks cells by "row, column".
    """
    rows, columns = STUDIES[study]
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        cells = {
            (row, column): [pool.submit(run, f"{start} {rest}", seed, root, out) for seed in range(seeds)]
            for column, start in columns.items()
            for row, rest in rows.items()
            if re.search(only, f"{row}, {column}")
        }
        table = {row: {"": row} for row in rows}
        for (row, column), futures in tqdm(cells.items()):
            table[row][column] = " / ".join(spread([each.result()[key] for each in futures]) for key in ("avg", "last"))
    print(tabulate(list(table.values()), "keys", tablefmt="github"))


if __name__ == "__main__":
    auto_cli(main)
