"""The papers' tables, which docs/papers.md describes. The same command again resumes where it stopped.

python benchmarks/tables.py hdsd-cifar100 [--cifar100 IMAGES_OR_FEATURES] [--seeds 1] [--jobs 2]
"""

import os
import re
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import product
from pathlib import Path
from threading import Event
from typing import Literal

from jsonargparse import auto_cli
from jsonargparse.typing import PositiveInt
from tqdm import tqdm

from cl_lightning.report.writing import FORMATS, report
from cl_lightning.runs import config
from cl_lightning.utils.errors import InputError
from cl_lightning.utils.signals import fail


def settings(data: str, base: int, *increments: int) -> list[str]:
    return [f"{data}_b0inc{n}" for n in increments] + [f"{data}_b{base}inc{n}" for n in increments[:2]]


def both_forms(experiment: str) -> list[str]:
    return [experiment, f"{experiment} hdsd_as_printed"]


VIM = ["vim_imnetr_5tasks", "vim_cifar100_5tasks", "vim_caltech256_5tasks"]
READ_A_TOKEN = ["bofa", "engine"]  # They run first, so that one pass of the encoder serves all rows.
METHODS = [*READ_A_TOKEN, "", "hdsd_as_printed", "rapf", "proof", "zero_shot"]
BLOCKS = [range(6), range(18, 24), range(12, 24), range(6, 24)]
CHOICES = [
    "",
    "hdsd_as_printed",
    "--mechanisms.fusion.quantile=0.9",
    "--mechanisms.replay.samples=2000",
    "--model.milestones=[4,10]",
    "--mechanisms.prior=null",
    "--model.random_start=true",
    "--mechanisms.hlm.base=10 --mechanisms.hlm.classes_per_rank=null",
    "--mechanisms.hlm.base=1 --mechanisms.hlm.classes_per_rank=1",
]
# Each table's experiments, and the rows that run on each of them. Both are names of configs, and flags.
TABLES = {
    "hdsd-imagenet100": (settings("imnet100", 50, 5, 10, 20), METHODS),
    "hdsd-cifar100": (settings("cifar100", 50, 5, 10, 20), METHODS),
    "hdsd-imagenet-r": (settings("imnetr", 100, 10, 20, 40), METHODS),
    "hdsd-ablation": (
        both_forms("imnetr_b0inc20"),
        ["no_gfm no_hlm", "no_gfm", "no_hlm", "no_sparse_loss", "no_centre_loss", ""],
    ),
    "hdsd-quantile": (both_forms("imnet100_b0inc10"), [f"--mechanisms.fusion.quantile={n / 10}" for n in range(5, 11)]),
    "hdsd-choices": (["cifar100_b0inc10 validation"], CHOICES),
    "inf-ssm-comparison": (VIM, ["seq", "ewc", "si", "mas", "lwf_abc", "", "inf_ssm_plus"]),
    "inf-ssm-plug-in": (VIM, ["er", "er inf_ssm", "lucir", "lucir inf_ssm", "xder", "xder inf_ssm"]),
    "inf-ssm-blocks": (
        VIM[:1],
        ["seq", *(f"--mechanisms.inf_ssm.blocks=[{','.join(map(str, some))}]" for some in BLOCKS), ""],
    ),
}


def folder_name(words: list[str], seed: int) -> str:
    short = (re.sub(r"^--(mechanisms\.)?", "", word) if word.startswith("--") else Path(word).stem for word in words)
    return re.sub(r"[^\w.+=]+", "-", "+".join(short).replace("=[", "=")).rstrip("-") + f"_seed{seed}"


def command(words: list[str], roots: dict[str, Path | None]) -> tuple[list[str], list[str]]:
    """Return a run's configs and flags."""
    configs = [word for word in words if not word.startswith("--")]
    benchmark = config.flatten(config.load(configs)).get("data.benchmark")
    if benchmark in roots and benchmark != "cifar100" and not roots[benchmark]:
        raise InputError(f"{configs[0]} needs its images: pass --{benchmark} FOLDER.")
    root = [f"--data.root={roots[benchmark]}"] if roots.get(benchmark) else []
    return configs, [*root, *(word for word in words if word.startswith("--"))]


@cache
def lacks_tokens(root: Path) -> bool:
    """Whether the data is a features folder that has the final features alone."""
    from cl_lightning.data.sources.features import encoder_of, read_features

    return bool(encoder_of(root)) and len(read_features(root).origin.widths) == 1


def check(commands: list[tuple[list[str], list[str]]]) -> None:
    """Parse each run's settings and list each experiment's data now, not after days of the runs before it."""
    from cl_lightning.runs.experiment import Experiment

    experiments = {configs[0]: Experiment("fit", config.load(configs), flags) for configs, flags in commands}
    for experiment in experiments.values():
        experiment.datamodule.setup("fit")


def fit_all(commands: list[tuple[list[str], list[str]]], jobs: int) -> None:
    def fit(configs: list[str], flags: list[str]) -> None:
        line = [sys.executable, "-m", "cl_lightning", "fit", *(f"--config={name}" for name in configs), *flags]
        line += ["--trainer.enable_progress_bar=false"] * (jobs > 1)
        if not failed.is_set() and subprocess.run(line, stdout=subprocess.DEVNULL).returncode:
            failed.set()
            raise InputError(f"This run failed: cl-lightning {shlex.join(line[3:])}")

    if jobs > 1:
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, os.cpu_count() // jobs)))
    print(f"{len(commands)} runs, {jobs} at a time", file=sys.stderr)
    started, failed = time.monotonic(), Event()
    with ThreadPoolExecutor(jobs) as pool:
        for done, _ in enumerate(pool.map(fit, *zip(*commands, strict=True)), start=1):
            line = "{n} of {total} runs done, {remaining} left"
            print(tqdm.format_meter(done, len(commands), time.monotonic() - started, bar_format=line), file=sys.stderr)


def main(
    table: Literal[*TABLES],
    cifar100: Path | None = None,
    imagenet100: Path | None = None,
    imagenet_r: Path | None = None,
    caltech256: Path | None = None,
    seeds: PositiveInt = 3,
    on: list[str] | None = None,
    rows: list[str] | None = None,
    flags: str = "",
    jobs: PositiveInt = 1,
    out: Path = Path("runs/tables"),
):
    """Run a table's cells, print it, and write it in all of `report`'s formats.

    Args:
        cifar100: Its --data.root, as are the next three. Without one, it is downloaded.
        on: Experiments in place of the paper's, such as [cifar100_b0inc10].
        rows: Rows in place of the paper's, such as [default, no_gfm no_hlm].
        flags: More flags for each run, such as --flags=--trainer.devices=4.
        jobs: Runs at a time.
    """
    roots = {"cifar100": cifar100, "imagenet100": imagenet100, "imagenet_r": imagenet_r, "caltech256": caltech256}
    commands, folders = [], []
    for seed, experiment, row in product(range(seeds), on or TABLES[table][0], rows or TABLES[table][1]):
        words = [word for word in shlex.split(f"{experiment} {row}") if word != "default"]
        if (folder := out.expanduser() / folder_name(words, seed)) not in folders:
            configs, own = command(words, roots)
            data = (Path(flag.partition("=")[2]).expanduser() for flag in own if flag.startswith("--data.root="))
            if {*configs} & {*READ_A_TOKEN} and any(map(lacks_tokens, data)):
                print(f"{folder.name} is left out: it needs the images, or features with tokens.", file=sys.stderr)
                continue
            commands.append((configs, [*shlex.split(flags), *own, f"--seed_everything={seed}", f"--run_dir={folder}"]))
            folders.append(folder)
    check(commands[: len(commands) // seeds])
    fit_all(commands, jobs)
    print(report(folders, [out / f"{table}{suffix}" for suffix in FORMATS]), f"Wrote {out / table}.*", sep="")


if __name__ == "__main__":
    try:
        auto_cli(main)
    except InputError as error:
        fail(error)
    except KeyboardInterrupt:
        sys.exit(130)
