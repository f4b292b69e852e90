"""Finds the images that would count twice or flatter a score: copies, near-identical ones, and those learnt before."""

import hashlib
import logging
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cl_lightning.data.cache import FeatureCache
from cl_lightning.data.checking import Fault, decode_each, refuse_unreadable
from cl_lightning.data.images import pixel_content
from cl_lightning.data.scenes import SIDE, find_scenes, thumbnail
from cl_lightning.data.sources.source import Source
from cl_lightning.data.splits import NOT_LEARNT, fingerprints, learnt_as
from cl_lightning.tasks.distributed import Ranks
from cl_lightning.tasks.samples import DECODING_FAULTS, Samples
from cl_lightning.utils.errors import InputError, blame
from cl_lightning.utils.escaping import printable

log = logging.getLogger(__name__)

Handling = Literal["scenes", "identical", "keep"]
MOST_NAMED = 20  # of relabelled images, in a message


@dataclass
class Findings:
    """What `screen` found. With the handling `keep`, the copies are counted and stay where they are."""

    handling: Handling
    copies: int = 0  # beyond an image's first, in one split
    near_identical: int = 0  # images that share their scene with another
    test_repeats: int = 0  # test images that repeat a training image
    in_two_classes: list[list[str]] = field(default_factory=list)  # the files of each such image
    unreadable: list[str] = field(default_factory=list)
    learnt_before: int = 0


class Screened(NamedTuple):
    source: Source  # the images that count, each with its scene
    learnt_scenes: Tensor  # those that have an image that the model has learnt
    repeats: Tensor  # the fingerprints of the test images that were left out
    findings: Findings


def _thumbnails(samples: Samples, ranks: Ranks) -> tuple[Tensor, list[str]]:
    """Return them, and for each image why it cannot be read, if so. Each rank decodes its share of the new ones."""
    cache, images, keys = FeatureCache("thumbnails", dtype="u1"), samples.items[ranks.mine], samples.keys[ranks.mine]
    known = {key: pixels.reshape(SIDE, SIDE) for key, pixels in cache.read(keys)}
    found: list[np.ndarray | Fault | None] = [known.get(key) for key in keys]
    missing = [row for row, each in enumerate(found) if each is None]
    with cache:
        for row, each in zip(
            missing, decode_each([images[row] for row in missing], thumbnail, draft=True), strict=True
        ):
            found[row] = each
            if not isinstance(each, Fault):
                cache.put([keys[row]], each[None])
    whole, blank = ranks.all_gather_list(found), np.zeros((SIDE, SIDE), np.uint8)
    pixels = np.array([blank if isinstance(each, Fault) else each for each in whole]).reshape(-1, SIDE, SIDE)
    return torch.from_numpy(pixels), [str(each) if isinstance(each, Fault) else "" for each in whole]


def _numbered(keys: Iterable[Hashable]) -> Tensor:
    numbers: dict[Hashable, int] = {}
    return torch.tensor([numbers.setdefault(key, len(numbers)) for key in keys], dtype=torch.long)


def _pixel_keys(samples: Samples, thumbnails: Tensor) -> list[bytes]:
    """Files that differ may hold the same pixels. Those with one thumbnail are decoded in full to tell."""
    small = [hash(each.tobytes()) for each in thumbnails.numpy()]
    files = Counter(dict(zip(samples.keys, small, strict=True)).values())
    by_pixels: dict[bytes, bytes] = {}
    for image, key, its_thumbnail in zip(samples.items, samples.keys, small, strict=True):
        if files[its_thumbnail] > 1 and key not in by_pixels:
            with blame(f"cannot read {image}", *DECODING_FAULTS):
                by_pixels[key] = hashlib.sha256(pixel_content(image.open())).digest()
    return [by_pixels.get(key, key) for key in samples.keys]


def _shares(groups: Tensor, is_marked: Tensor) -> Tensor:
    """Whether each row's group has a marked row."""
    return torch.isin(groups, groups[is_marked])


def _least(groups: Tensor, values: Tensor) -> Tensor:
    """Return the least value of each row's group, for groups that are numbered from 0."""
    least = values.new_zeros(int(groups.max()) + 1 if len(groups) else 0)
    return least.scatter_reduce(0, groups, values, "amin", include_self=False)[groups]


def _is_copy(samples: Samples, groups: Tensor) -> Tensor:
    """Of a group, all but the file with the shortest path: `1.jpg` stays, and `1 (2).jpg` and `1 - Copy.jpg` go."""
    is_copy, seen = torch.zeros(len(groups), dtype=torch.bool), set()
    shared = (groups.bincount()[groups] > 1).nonzero()[:, 0].tolist()
    for row in sorted(shared, key=lambda row: len(str(samples.items[row]))):
        is_copy[row] = (group := int(groups[row])) in seen
        seen.add(group)
    return is_copy


def _scenes(samples: Samples, thumbnails: Tensor, pictures: Tensor, ranks: Ranks) -> Tensor:
    """Search each picture once, in an order that no name decides. Rank 0's rounding holds for all ranks."""
    row_of = {int(pictures[row]): row for row in sorted(range(len(samples)), key=samples.keys.__getitem__)}
    rows, scenes = torch.tensor([*row_of.values()]), torch.zeros_like(pictures)
    if ranks.rank == 0 and len(rows):
        scenes[pictures[rows]] = find_scenes(thumbnails[rows], samples.labels[rows])
    return ranks.all_gather_object(scenes)[0][pictures]


def _refuse_relabelled(samples: Samples, learnt: Tensor, classes: Sequence[str]) -> None:
    rows = ((learnt != NOT_LEARNT) & (learnt != samples.labels)).nonzero()[:, 0].tolist()
    lines = [f"{samples.items[row]}: learnt as {classes[int(learnt[row])]!r}" for row in rows[:MOST_NAMED]]
    if len(rows) > MOST_NAMED:
        lines.append("...")
    if rows:
        title = (
            f"The model has learnt some images under another label ({len(rows)}), and would have them under both. "
            "Remove them here, or fit a new model on the corrected folders:"
        )
        raise InputError("\n  ".join([title, *lines]))


def _list(title: str, lines: Sequence[str]) -> None:
    if lines:
        log.warning("%s (%d):\n  %s", title, len(lines), "\n  ".join(map(printable, lines)))


def _readable(samples: Samples, skip_unreadable: bool, findings: Findings, ranks: Ranks) -> tuple[Tensor, Tensor]:
    """Return which images can be read, and the thumbnails of those."""
    thumbnails, faults = _thumbnails(samples, ranks)
    findings.unreadable = sorted(filter(None, faults))
    if not skip_unreadable:
        refuse_unreadable(findings.unreadable)
    _list("Skipping the images that cannot be read", findings.unreadable)
    is_readable = torch.tensor([not fault for fault in faults], dtype=torch.bool)
    return is_readable, thumbnails[is_readable]


def _in_two_classes(samples: Samples, pictures: Tensor) -> tuple[Tensor, list[list[str]]]:
    """Return which rows have a picture that also has another label, and each such picture's files."""
    is_torn = _shares(pictures, samples.labels != _least(pictures, samples.labels))
    files: dict[int, list[str]] = {}
    for row in is_torn.nonzero()[:, 0].tolist():
        files.setdefault(int(pictures[row]), []).append(f"{samples.items[row]}")
    return is_torn, [*files.values()]


def screen(
    source: Source, handling: Handling, skip_unreadable: bool, learnt_before: Tensor, is_to_learn: bool, ranks: Ranks
) -> Screened:
    """Number the rows' pictures and scenes over both splits, and leave out the rows that must not count."""
    samples = (source.train + source.test if source.test else source.train).keyed(ranks)
    is_test, findings = torch.arange(len(samples)) >= len(source.train), Findings(handling)
    learnt = learnt_as(samples, source.classes, learnt_before)
    if is_to_learn:
        _refuse_relabelled(samples, learnt, source.classes)
    is_compared = handling != "keep" and not source.origin
    if is_compared or (skip_unreadable and not source.origin):
        rows, thumbnails = _readable(samples, skip_unreadable, findings, ranks)
        samples, is_test, learnt = samples[rows], is_test[rows], learnt[rows]

    scenes = pictures = _numbered(_pixel_keys(samples, thumbnails) if is_compared else samples.keys)
    is_learnt = _shares(pictures, learnt != NOT_LEARNT)
    is_torn, findings.in_two_classes = _in_two_classes(samples, pictures)
    is_copy = _is_copy(samples, 2 * pictures + is_test) & ~is_torn & ~is_learnt
    findings.learnt_before, findings.copies = int(is_learnt.sum()), int(is_copy.sum())
    if handling != "scenes":  # otherwise a features folder keeps the scenes that it brings
        samples = replace(samples, scenes=samples.ids)
    elif is_compared:
        scenes = _scenes(samples, thumbnails, pictures, ranks)
        samples = replace(samples, scenes=_least(scenes, samples.ids.masked_fill(is_copy, torch.iinfo(torch.long).max)))

    counts, is_repeat = ~is_learnt, torch.zeros_like(is_test)
    if handling != "keep":
        _list("Learning as neither class the images that lie in two", [*map(", ".join, findings.in_two_classes)])
        counts &= ~is_torn & ~is_copy
        is_repeat = counts & is_test & _shares(scenes, is_learnt | (counts & ~is_test))
        counts &= ~is_repeat
        findings.test_repeats = int(is_repeat.sum())
        findings.near_identical = int((scenes[counts].bincount()[scenes[counts]] > 1).sum())
    source = replace(source, train=samples[counts & ~is_test], test=source.test and samples[counts & is_test])
    return Screened(source, samples.scenes[is_learnt], fingerprints(samples[is_repeat], source.classes), findings)
