"""Which classes each task teaches, and which epochs it takes."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from cl_lightning.utils.errors import InputError

BenchmarkName = Literal["cifar100", "imagenet100", "imagenet_r", "caltech256", "digits"]
MOST_CLASSES = 10_000  # HDSD keeps 1 MB a class, and compares the prompts of all pairs


@dataclass(frozen=True)
class Scenario:
    """Class names in learning order, cut into tasks. Everywhere past the DataModule, a label indexes `classes`.

    >>> Scenario(("cat", "dog", "eel"), (2, 1)).labels(task=1)
    range(2, 3)
    """

    classes: tuple[str, ...]
    task_sizes: tuple[int, ...]

    def __post_init__(self) -> None:
        if len(self.classes) > MOST_CLASSES:
            raise InputError(f"There are {len(self.classes):,} classes, and a model takes {MOST_CLASSES:,} at most.")

    def __len__(self) -> int:
        return len(self.task_sizes)

    def labels(self, task: int) -> range:
        """Return the labels that are new in `task`, counted from 0. Its `stop` is the number of classes seen."""
        start = sum(self.task_sizes[:task])
        return range(start, start + self.task_sizes[task])

    def with_task(self, new_classes: Sequence[str]) -> Scenario:
        """Add a task. One that brings only more images of known classes has a size of 0."""
        return Scenario((*self.classes, *new_classes), (*self.task_sizes, len(new_classes)))


def task_sizes(classes: int, base_classes: int, increment: int) -> tuple[int, ...]:
    """Cut `classes` into a base task (none if 0) and tasks of `increment`. The last takes what is left.

    >>> task_sizes(10, base_classes=5, increment=2)
    (5, 2, 2, 1)
    """
    if base_classes > classes:
        raise InputError(f"--data.base_classes is {base_classes}, but the data has only {classes} classes.")
    rest = (min(increment, classes - start) for start in range(base_classes, classes, increment))
    return (base_classes, *rest) if base_classes else tuple(rest)


class EpochSchedule:
    """Lays all tasks' epochs end to end, so that one `trainer.fit` runs them.

    >>> EpochSchedule([2, 3]).task_of(2)
    1
    """

    def __init__(self, epochs_per_task: Iterable[int]) -> None:
        self._bounds = [0, *accumulate(epochs_per_task)]

    @property
    def total(self) -> int:
        return self._bounds[-1]

    def epochs(self, task: int) -> range:
        """Return the epochs of the run that `task` takes."""
        return range(self._bounds[task], self._bounds[task + 1])

    def task_of(self, epoch: int) -> int:
        """Return the task of an epoch. A finished run stays in its last task."""
        return bisect_right(self._bounds, min(epoch, self.total - 1)) - 1
