"""Which task each epoch belongs to."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate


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
