"""Keeps periodic work, such as saving and plotting, to a share of a run's time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

EVERY_SECONDS = 60.0


class TimeBudget:
    """After each task and, within one, once a minute, as far as the run takes `rarity` times as long as its chores.

    A chore's time grows with its `size` at most. Until one has been timed, each unit is thought to take `guess`.
    """

    def __init__(self, started: float, rarity: float, guess: float = 0.0) -> None:
        self._started = self._done_at = started
        self._rarity, self._spent, self._seconds_a_unit = rarity, 0.0, guess

    def is_due(self, size: int, is_task_end: bool) -> bool:
        now = time.monotonic()
        is_affordable = self._rarity * (self._spent + self._seconds_a_unit * size) <= now - self._started
        return is_affordable and (is_task_end or now - self._done_at >= EVERY_SECONDS)

    @contextmanager
    def timing(self, size: int) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._done_at = time.monotonic()
        self._spent += self._done_at - began
        self._seconds_a_unit = (self._done_at - began) / size
