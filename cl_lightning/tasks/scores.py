"""The summaries of an accuracy matrix."""

from collections.abc import Sequence
from statistics import fmean

Accuracies = Sequence[float | None]  # None stands for a task with no image to score
NAMES = {"avg": "Avg", "last": "Last", "aa": "AA", "aia": "AIA", "fm": "FM"}


def seen_accuracy(row: Accuracies, counts: Sequence[int]) -> float | None:
    """Return the accuracy over all images of the tasks in `row`."""
    scored = [(accuracy, n) for accuracy, n in zip(row, counts, strict=False) if accuracy is not None]
    return fmean(*zip(*scored, strict=True)) if scored else None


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
