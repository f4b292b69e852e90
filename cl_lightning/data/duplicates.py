"""Finds the images that would count twice or flatter a score: copies, near-identical ones, and those learnt before."""

import hashlib
import logging
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from cl_lightning.data.scenes import SIDE, find_scenes, thumbnail
from cl_lightning.data.source import Source
from cl_lightning.data.splits import learnt_as
from cl_lightning.errors import InputError, blame
from cl_lightning.escaping import printable
from cl_lightning.tasks.cache import FeatureCache
from cl_lightning.tasks.checking import Fault, decode_each, refuse_unreadable
from cl_lightning.tasks.ranks import Ranks
from cl_lightning.tasks.samples import DECODING_FAULTS, Samples

log = logging.getLogger(__name__)

Handling = Literal["scenes", "identical", "keep"]
MOST_NAMED = 20  # of relabelled images, in a message
NOT_LEARNT = -1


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
    whole, blank = ranks.merged(found), np.zeros((SIDE, SIDE), np.uint8)
    pixels = np.array([blank if isinstance(each, Fault) else each for each in whole]).reshape(-1, SIDE, SIDE)
    return torch.from_numpy(pixels), [str(each) if isinstance(each, Fault) else "" for each in whole]


def _numbered(keys: Iterable[Hashable]) -> Tensor:
    numbers: dict[Hashable, int] = {}
    return torch.tensor([numbers.setdefault(key, len(numbers)) for key in keys], dtype=torch.long)


def _pixel_keys(samples: Samples, thumbnails: Tensor) -> list[bytes]:
    """Files that differ may hold the same pixels. Those with one thumbnail are decoded in full to tell."""
    small = [hash(each.tobytes()) for each in thumbnails.numpy()]
    files = Counter(dict(zip(samples.keys, small, strict=True)).values())
    keys = list(samples.keys)
    for row, image in enumerate(samples.items):
        if files[small[row]] > 1:
            with blame(f"cannot read {image}", *DECODING_FAULTS):
                picture = image.open()
            keys[row] = hashlib.sha256(repr(picture.size).encode() + picture.tobytes()).digest()
    return keys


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
    return ranks.gathered(scenes)[0][pictures]


def _refuse_relabelled(samples: Samples, learnt: Tensor, classes: Sequence[str]) -> None:
    rows = ((learnt != NOT_LEARNT) & (learnt != samples.labels)).nonzero()[:, 0].tolist()
    lines = [f"{samples.items[row]}: learnt as {classes[int(learnt[row])]!r}" for row in rows[:MOST_NAMED]]
    if rows:
        title = (
            f"The model has learnt some images under another label ({len(rows)}), and would have them under both. "
            "Remove them here, or fit a new model on the corrected folders:"
        )
        raise InputError("\n  ".join([title, *lines, *["..."][: len(rows) > MOST_NAMED]]))


def _list(title: str, lines: Sequence[str]) -> None:
    if lines:
        log.warning("%s (%d):\n  %s", title, len(lines), "\n  ".join(map(printable, lines)))


def screen(
    source: Source, handling: Handling, skip_unreadable: bool, learnt_before: Tensor, is_to_learn: bool, ranks: Ranks
) -> tuple[Source, Tensor, Findings]:
    """Return the images that count, the scenes that have an image `learnt_before`, and what was found."""
    samples = (source.train + source.test if source.test else source.train).keyed(ranks)
    is_test, findings = torch.arange(len(samples)) >= len(source.train), Findings(handling)
    learnt = learnt_as(samples, source.classes, learnt_before, NOT_LEARNT)
    if is_to_learn:
        _refuse_relabelled(samples, learnt, source.classes)
    is_learnt, thumbnails = learnt != NOT_LEARNT, None
    if not source.origin and (handling != "keep" or skip_unreadable):
        thumbnails, faults = _thumbnails(samples, ranks)
        findings.unreadable = sorted(filter(None, faults))
        if not skip_unreadable:
            refuse_unreadable(findings.unreadable)
        _list("Skipping the images that cannot be read", findings.unreadable)
        rows = torch.tensor([not fault for fault in faults], dtype=torch.bool)
        samples, thumbnails, is_test, is_learnt = samples[rows], thumbnails[rows], is_test[rows], is_learnt[rows]

    pictures = _numbered(samples.keys if thumbnails is None or handling == "keep" else _pixel_keys(samples, thumbnails))
    is_torn = _shares(pictures, samples.labels != _least(pictures, samples.labels))
    files: dict[int, list[str]] = {}
    for row in is_torn.nonzero()[:, 0].tolist():
        files.setdefault(int(pictures[row]), []).append(str(samples.items[row]))
    findings.in_two_classes = [*files.values()]
    is_copy = _is_copy(samples, 2 * pictures + is_test) & ~is_torn
    scenes = pictures
    if handling == "scenes" and thumbnails is not None:
        scenes = _scenes(samples, thumbnails, pictures, ranks)
    is_learnt = _shares(pictures, is_learnt)
    is_fresh = ~(is_learnt | is_torn | is_copy)
    is_repeat = is_fresh & is_test & _shares(scenes, is_learnt | ~(is_test | is_torn))
    findings.learnt_before, findings.copies = int(is_learnt.sum()), int((is_copy & ~is_learnt).sum())
    findings.test_repeats = int(is_repeat.sum())

    counts = ~is_learnt
    if handling != "keep":
        _list("Learning as neither class the images that lie in two", [", ".join(each) for each in files.values()])
        counts = is_fresh & ~is_repeat
        findings.near_identical = int((scenes[counts].bincount(minlength=len(scenes))[scenes[counts]] > 1).sum())
    if handling == "scenes" and thumbnails is not None:
        samples = replace(samples, scenes=_least(scenes, samples.ids.where(~is_copy, samples.ids.max())))
    elif handling != "scenes":  # a features folder brings its scenes along
        samples = replace(samples, scenes=samples.ids)
    test = None if source.test is None else samples[counts & is_test]
    return replace(source, train=samples[counts & ~is_test], test=test), samples.scenes[is_learnt], findings
