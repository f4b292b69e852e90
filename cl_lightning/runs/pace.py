"""When a run saves."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

SAVE_EVERY_SECONDS = 60.0
WORK_PER_SAVE = 50


class Pace:
    """After each task and, within one, once a minute, as far as all saves stay within a share of the time so far."""

    def __init__(self, started: float) -> None:
        self._started = self._saved_at = started
        self._spent = self._seconds_a_class = 0.0  # a checkpoint grows with the classes at most

    def is_due(self, classes: int, is_task_end: bool) -> bool:
        now = time.monotonic()
        is_affordable = WORK_PER_SAVE * (self._spent + self._seconds_a_class * classes) <= now - self._started
        return is_affordable and (is_task_end or now - self._saved_at >= SAVE_EVERY_SECONDS)

    @contextmanager
    def saving(self, classes: int) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._saved_at = time.monotonic()
        self._spent += self._saved_at - began
        self._seconds_a_class = (self._saved_at - began) / classes
