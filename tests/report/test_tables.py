"""The make targets for the papers' tables."""

import csv
import re
import runpy
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import toys

from cl_lightning.runs import config
from cl_lightning.runs.experiment import Experiment

SCRIPT = runpy.run_path(toys.ROOT / "benchmarks/tables.py")


def make(target, arguments):
    line = ["make", "-C", toys.ROOT, "-o", "install", target, f"BIN={Path(sys.executable).parent}", f"ARGS={arguments}"]
    return subprocess.run(line, capture_output=True, text=True)


@pytest.mark.parametrize("table", SCRIPT["TABLES"])
def test_each_table_has_a_target_and_cells_that_differ(table):
    assert all(re.search(rf"{table}\b", (toys.ROOT / name).read_text()) for name in ("Makefile", "docs/papers.md"))
    experiments, rows = SCRIPT["TABLES"][table]
    cells = [f"{experiment} {row}".split() for experiment, row in product(experiments, rows)]
    commands = [SCRIPT["command"](words, {}) for words in cells]
    settings = [Experiment("fit", config.load(configs), flags).resolved for configs, flags in commands[: len(rows)]]
    assert len({*map(str, settings)}) == len(rows)
    assert len({SCRIPT["folder_name"](words, 0) for words in cells}) == len(cells)


def test_a_table_runs_and_keeps_what_is_finished(tmp_path):
    features = toys.write_features(tmp_path / "my features")
    arguments = f"--cifar100 '{features}' --on [cifar100_b0inc10] --rows [bofa,no_hlm] --seeds 2 --jobs 2"
    arguments += f" --out {tmp_path}"
    flags = "--data.benchmark=null --data.increment=3 --model.epochs=1 --trainer.accelerator=cpu"
    first, configs = tmp_path / "cifar100_b0inc10+no_hlm_seed0", ["--config=cifar100_b0inc10", "--config=no_hlm"]
    toys.main(["fit", *configs, f"--data.root={features}", f"--run_dir={first}", *flags.split()])
    saved_at = (first / "last.ckpt").stat().st_mtime_ns
    done = make("hdsd-ablation", f"{arguments} --flags='{flags}'")
    assert done.returncode == 0, done.stderr
    assert "bofa_seed1 is left out" in done.stderr
    assert (first / "last.ckpt").stat().st_mtime_ns == saved_at
    (line,) = csv.DictReader((tmp_path / "hdsd-ablation.csv").read_text().splitlines())
    assert (line["method"], line["seeds"]) == ("HDSD without HLM, centre loss", "0 1")


def test_a_missing_data_set_is_named_before_any_run(tmp_path):
    done = make("inf-ssm-comparison", f"--imagenet_r {tmp_path} --out {tmp_path}/out")
    assert "vim_caltech256_5tasks needs its images: pass --caltech256" in done.stderr
    assert not (tmp_path / "out").exists()
