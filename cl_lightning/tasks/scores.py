"""The summaries of an accuracy matrix, and what they rest on."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import NamedTuple

Accuracies = Sequence[float | None]  # None stands for a task with no image to score
FEW_IMAGES = 2000  # below which a score's interval is shown. From here on it reaches about 2 points at most.
NAMES = {"avg": "Avg", "last": "Last", "aa": "AA", "aia": "AIA", "fm": "FM"}


def seen_accuracy(row: Accuracies, counts: Sequence[int]) -> float | None:
    """Return the accuracy over all images of the tasks in `row`."""
    scored = [(accuracy, n) for accuracy, n in zip(row, counts, strict=False) if accuracy is not None]
    return fmean(*zip(*scored, strict=True)) if scored else None


def wilson_interval(accuracy: float, images: int) -> tuple[float, float]:
    """Return Wilson's 95 % interval for an accuracy in percent.

    >>> [round(end, 1) for end in wilson_interval(100, 6)]
    [61.0, 100.0]
    """
    share, k = min(accuracy / 100, 1), NormalDist().inv_cdf(0.975) ** 2 / images
    middle, half = share + k / 2, math.sqrt(k * share * (1 - share) + k**2 / 4)
    return max(0.0, 100 * (middle - half) / (1 + k)), min(100.0, 100 * (middle + half) / (1 + k))


class Coverage(NamedTuple):
    """What a score rests on."""

    images: int
    scenes: int  # among those images. Near-identical ones are no independent trials.
    scored_classes: int
    classes: int

    def interval(self, accuracy: float | None) -> tuple[float, float] | None:
        return wilson_interval(accuracy, self.scenes) if self.scenes and accuracy is not None else None

    @property
    def is_few(self) -> bool:
        return self.scenes < FEW_IMAGES

    @property
    def of_classes(self) -> str:
        return (
            f"{self.classes:,} classes"
            if self.scored_classes == self.classes
            else f"{self.scored_classes:,} of the {self.classes:,} classes"
        )

    def describe(self, accuracy: float, kind: str) -> str:
        """
        >>> Coverage(6, 6, 2, 8).describe(100, "held-out")
        '100.00 % on 6 held-out images of 2 of the 8 classes (95 % interval: 61 to 100)'
        """
        text = f"{accuracy:.2f} % on {self.images:,} {kind} image{'s' if self.images > 1 else ''} of {self.of_classes}"
        return (
            text + " (95 % interval: {:.0f} to {:.0f})".format(*wilson_interval(accuracy, self.scenes))
            if self.is_few
            else text
        )


def _mean(values: Accuracies) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def summarise(matrix: Sequence[Accuracies], counts: Sequence[int]) -> dict[str, float | None]:
    """Return `last`, `avg`, `aa`, `aia` and `fm` (docs/runs.md), where `matrix[k][j]` is task j after task k."""
    seen = [seen_accuracy(row, counts) for row in matrix]
    histories = [[a for row in matrix[task:] if (a := row[task]) is not None] for task in range(len(matrix) - 1)]
    return {
        "last": _mean(seen[-1:]),
        "avg": _mean(seen),
        "aa": _mean(matrix[-1]) if matrix else None,
        "aia": _mean([_mean(row) for row in matrix]),
        "fm": _mean([max(history) - history[-1] for history in histories if history]) or 0.0,
    }
