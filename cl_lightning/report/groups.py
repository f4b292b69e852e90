"""Folds runs that differ only in seed into rows, and sorts the rows into groups that can be compared."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, starmap, zip_longest
from statistics import fmean, stdev
from typing import NamedTuple

from cl_lightning.report.finding import Protocol, Run
from cl_lightning.runs.identity import differences, weight_differences
from cl_lightning.runs.papers import Figures

log = logging.getLogger(__name__)


class Spread(NamedTuple):
    mean: float
    sd: float | None  # of the sample, where there are two values or more

    def __str__(self) -> str:
        return f"{self.mean:.2f}" + ("" if self.sd is None else f" ± {self.sd:.2f}")


def spread(values: Iterable[float | None]) -> Spread | None:
    known = [value for value in values if value is not None]
    return Spread(fmean(known), stdev(known) if len(known) > 1 else None) if known else None


@dataclass
class Row:
    """Runs that differ only in their seeds."""

    runs: list[Run]
    name: str
    method: str
    paper: Figures | None
    bounds: tuple[str, ...] = ()  # the only scores of a joint-training row, of which it is the upper bound

    @property
    def is_joint(self) -> bool:
        return bool(self.bounds)

    def score(self, key: str) -> Spread | None:
        return None if self.is_joint and key not in self.bounds else spread(run.scores[key] for run in self.runs)

    @property
    def interval(self) -> tuple[float, float] | None:
        """Of the mean Last. All seeds score the same images, so more of them do not narrow it."""
        return self.runs[0].protocol.coverage.interval(last.mean if (last := self.score("last")) else None)

    @property
    def departures(self) -> str:
        differences = self.paper.differences if self.paper else {}
        return ", ".join(f"{flag} {values['run']} (paper: {values['paper']})" for flag, values in differences.items())


def _encoder_title(model: str, pretrained: str | None, image_size: str | None, merge_from: str | None) -> str:
    """
    >>> [_encoder_title("ViT-B-16", "openai", "null", "6"), _encoder_title("local-dir:cnn", "", "64", "")]
    ['ViT-B-16 (openai) with tokens merged from block 6', 'local-dir:cnn (its own weights) at 64 pixels']
    """
    start = "from random weights" if pretrained == "none" else pretrained or "its own weights"
    size = "" if image_size in (None, "", "null") else f" at {image_size} pixels"
    merging = "" if merge_from in (None, "", "null") else f" with tokens merged from block {merge_from}"
    return f"{model} ({start}){size}{merging}"


@dataclass
class Group:
    """Rows that had one protocol, and after them those of joint training on the same data."""

    number: int
    rows: list[Row]
    warning: str  # why it cannot be compared with the groups before it

    @property
    def protocol(self) -> Protocol:
        return self.rows[0].runs[0].protocol

    @property
    def title(self) -> str:
        protocol, weights = self.protocol, self.protocol.weights
        counted = [(len([*same]), size) for size, same in groupby(protocol.task_sizes)]
        sizes = " and ".join(f"{count} {'task' if count == 1 else 'tasks'} of {size}" for count, size in counted)
        parts = (weights.get(key, "").split(" + ") for key in ("model", "pretrained", "image_size", "merge_from"))
        encoder = " + ".join(starmap(_encoder_title, zip_longest(*parts)))
        images = f"{protocol.coverage.images:,} {protocol.scored_on} image"
        images += "" if protocol.coverage.images == 1 else "s"
        images += f" of {protocol.coverage.of_classes}" if self.is_partial else ""
        encoder += ", without normalisation" if "normalise" in weights else ""
        return f"{self.number}. {protocol.benchmark or 'Own data'}, {sizes} classes, {images}, {encoder}"

    @property
    def is_partial(self) -> bool:
        """Whether its scores leave classes out, as they do after `learn`."""
        return 0 < self.protocol.coverage.scored_classes < self.protocol.coverage.classes

    @property
    def notes(self) -> list[str]:
        sources = dict.fromkeys(f"Paper: {row.paper.source}" for row in self.rows if row.paper)
        departures = [
            f"{row.name} departs from the paper's settings: {row.departures}." for row in self.rows if row.departures
        ]
        return [*filter(None, [self.warning]), *sources, *departures]


def mismatches(first: Protocol, second: Protocol) -> list[str]:
    """Name what keeps two runs from being compared."""
    if first == second:
        return []
    has_same_classes = sorted(first.classes) == sorted(second.classes)
    has_same_split = first.split_hash == second.split_hash
    kinds, contents = zip(*(str(each.content_hash).partition(":")[::2] for each in (first, second)), strict=True)
    weights = weight_differences(first.weights, second.weights)
    found = {
        "weights": {*weights} - {"framing"} or first.learnt_from != second.learnt_from,
        "framing": "framing" in weights,
        "classes": not has_same_classes,
        "split": has_same_classes and not has_same_split,
        kinds[0]: has_same_split and kinds[0] == kinds[1] and contents[0] != contents[1],  # images, or features
        "class order": has_same_classes and first.classes != second.classes,
        "tasks": first.task_sizes != second.task_sizes,
    }
    return [name for name, differs in found.items() if differs]


def _has_other_data(first: Run, second: Run) -> bool:
    """Whether more differs between two runs than how their classes are divided into tasks."""
    return bool({*mismatches(first.protocol, second.protocol)} - {"class order", "tasks"})


def _is_upper_bound(run: Run, table: Sequence[Run]) -> bool:
    """Whether `run` learnt in one task what the runs of a table learnt in several."""
    is_joint = len(run.protocol.task_sizes) == 1 and not run.protocol.learnt_from
    is_incremental = len(table[0].protocol.task_sizes) > 1
    return is_joint and is_incremental and not any(_has_other_data(run, other) for other in table)


def _partition[Item](items: Iterable[Item], differ: Callable[[Item, Item], object]) -> list[list[Item]]:
    parts: list[list[Item]] = []
    for item in items:
        if part := next((part for part in parts if not any(differ(other, item) for other in part)), None):
            part.append(item)
        else:
            parts.append([item])
    return parts


def _row(runs: Sequence[Run]) -> Row:
    by_seed: dict[int, Run] = {}
    for run in runs:
        if (kept := by_seed.setdefault(run.seed, run)) is not run:  # it would shrink the standard deviation
            log.warning("Left out %r, which repeats the settings and the seed of %r.", str(run.path), str(kept.path))
    runs = [by_seed[seed] for seed in sorted(by_seed)]
    paths = (run.path.resolve() for run in runs)
    names = dict.fromkeys(re.sub(r"[\W_]*seed[\W_]?\d+$", "", path.name) or path.parent.name for path in paths)
    return Row(runs, ", ".join(names), runs[0].method, runs[0].paper)


def _tell_apart(rows: Sequence[Row]) -> None:
    """Add to rows of one name and method the settings in which they differ."""
    for alike in _partition(rows, lambda a, b: (a.name, a.method) != (b.name, b.method)):
        keys = dict.fromkeys(key for row in alike for key in differences(alike[0].runs[0].essence, row.runs[0].essence))
        for row in alike if keys else ():
            flags = row.runs[0].flags
            row.name += f" ({', '.join(f'{key}={flags[key]}' if key in flags else key for key in keys)})"


def _rows(runs: Sequence[Run]) -> list[Row]:
    folded = _partition(runs, lambda a, b: (a.essence, a.method) != (b.essence, b.method) or _has_other_data(a, b))
    _tell_apart(rows := [*map(_row, folded)])
    return rows


def _joint_row(row: Row, incremental: Run) -> Row:
    """AA weighs all tasks equally, so it is the accuracy over all images only if the tasks have equally many."""
    bounds = ("last", "aa") if len({*incremental.test_counts} - {0}) == 1 else ("last",)
    return replace(row, method=f"{row.method}, joint (upper bound)", paper=None, bounds=bounds)


def _warning(earlier: Sequence[Group], protocol: Protocol) -> str:
    numbers: dict[str, list[str]] = {}
    for other in earlier:
        runs = (run for row in other.rows if not row.is_joint for run in row.runs)
        found = (name for run in runs for name in mismatches(run.protocol, protocol))
        numbers.setdefault(", ".join(dict.fromkeys(found)), []).append(str(other.number))
    return " ".join(f"Not comparable with {', '.join(each)}: other {why}." for why, each in numbers.items())


def group(runs: Sequence[Run]) -> list[Group]:
    """Make a group of each protocol. A joint-training run is in every group that it bounds, or else in its own."""
    tables = _partition(runs, lambda a, b: mismatches(a.protocol, b.protocol))
    groups: list[Group] = []
    for table in tables:
        if own := [run for run in table if not any(_is_upper_bound(run, other) for other in tables)]:
            joint = [_joint_row(row, own[0]) for row in _rows([run for run in runs if _is_upper_bound(run, own)])]
            groups.append(Group(len(groups) + 1, _rows(own) + joint, _warning(groups, own[0].protocol)))
    return groups
