"""Finds finished runs, and reads what a report needs of them."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from cl_lightning.runs.config import Settings
from cl_lightning.runs.formats import CHECKPOINT, CONFIG, CONFIG_HEADER, RESULTS, RESULTS_VERSION
from cl_lightning.runs.identity import essence, that_matter
from cl_lightning.runs.papers import Figures, figures_for
from cl_lightning.runs.upgrade import upgrade, upgrade_results
from cl_lightning.tasks.scores import NAMES, Accuracies, Coverage, seen_accuracy
from cl_lightning.utils.errors import InputError, blame, some
from cl_lightning.utils.files import check_format, read_text

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Protocol:
    """What a run learnt from, in which tasks, and what it was scored on."""

    benchmark: str | None
    classes: list[str]
    task_sizes: list[int]
    coverage: Coverage
    scored_on: str
    split_hash: str
    weights: dict[str, str]
    learnt_from: str | None
    content_hash: str | None


@dataclass(frozen=True)
class Run:
    path: Path
    settings: Settings
    flags: Settings  # the settings that matter, by the names of their flags
    essence: Settings  # without the seed
    protocol: Protocol
    seed: int
    exemplars: int
    scores: dict[str, float | None]
    matrix: list[list[float | None]]
    test_counts: list[int]
    headline_scores: list[str]
    method: str
    paper: Figures | None
    curve: Accuracies  # the accuracy on all classes seen, after each task


def _number(value: Any) -> float | None:
    if value is not None and not 0 <= value <= 100.001:
        raise ValueError(f"{value} is no percentage")
    return value


def read_run(folder: Path) -> Run:
    faults = (LookupError, TypeError, ValueError, AttributeError, yaml.YAMLError)
    with blame(f"{folder / CONFIG} is damaged", *faults):
        settings = upgrade(yaml.safe_load(read_text(folder / CONFIG)))
        flags, unseeded = that_matter(settings), essence(settings | {"seed_everything": None})
    with blame(f"{folder / RESULTS} is damaged", *faults):
        results = json.loads(read_text(folder / RESULTS))
        check_format(folder / RESULTS, results["format_version"], RESULTS_VERSION)
        results = upgrade_results(results, settings)
        source, counts, sizes = results["provenance"], results["test_counts"], [*map(int, results["task_sizes"])]
        matrix = [[*map(_number, row)] for row in results["accuracy_matrix"]]
        if not sizes or [len(row) for row in matrix] != [*range(1, len(sizes) + 1)]:
            raise ValueError("its accuracy matrix does not fit its tasks")
        split, weights = (source["scored_on"], source["split_hash"]), {"model": ""} | source["weights"]
        optional = source["learnt_from"], source["content_hash"]
        protocol = Protocol(
            source["benchmark"], results["classes"], sizes, Coverage(**results["coverage"]), *split, weights, *optional
        )
        scores, curve = {key: _number(results[key]) for key in NAMES}, [seen_accuracy(row, counts) for row in matrix]
        seed, exemplars = int(source["seed"]), int(source["exemplars"])
        headline = [key for key in results["headline_scores"] if key in NAMES]
        outcome = scores, matrix, counts, headline, str(results["method"]), figures_for(settings, results), curve
        return Run(folder, settings, flags, unseeded, protocol, seed, exemplars, *outcome)


def _runs_below(path: Path) -> Iterator[Path]:
    """Other programs have files of these names too, so a run has all three, or a config that says what it is."""
    visited = set()
    for folder, below, names in os.walk(path, followlinks=True):
        visited.add(Path(folder).resolve())
        below[:] = [name for name in below if name[0] != "." and Path(folder, name).resolve() not in visited]
        below.sort(key=lambda name: name.split("_seed"))  # an experiment before its overlays
        is_own = CONFIG in names and CONFIG_HEADER.encode().strip() in Path(folder, CONFIG).read_bytes()
        if is_own or {CONFIG, RESULTS, CHECKPOINT} <= {*names}:
            yield Path(folder)


def find_runs(paths: Sequence[Path]) -> list[Run]:
    """Read each run that is at or below one of `paths` once, and leave out those that have not finished."""
    folders: dict[Path, Path] = {}
    for given in map(Path.expanduser, paths):
        path = given.parent if given.name in (RESULTS, CONFIG) and given.is_file() else given
        with blame(f"cannot read {path}", OSError):
            if not (found := [*_runs_below(path)]):
                lack = f"no {CONFIG} that a run wrote" if path.is_dir() else "no folder of that name"
                raise InputError(f"{path} holds no run: there is {lack}.")
        folders |= {folder.resolve(): folder for folder in found}
    unfinished = [str(folder) for folder in folders.values() if not (folder / RESULTS).exists()]
    if len(unfinished) == len(folders):
        raise InputError(f"No run has finished: {some(unfinished)}. A run's own command resumes it.")
    if unfinished:
        log.warning("Left out runs that have not finished (%d): %s.", len(unfinished), some(unfinished))
    return [read_run(folder) for folder in folders.values() if str(folder) not in unfinished]
