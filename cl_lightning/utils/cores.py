"""Lets a batch use the cores that no other batch has, for work whose rows do not depend on each other."""

import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager

ROWS = 24  # a core gets a multiple of this many, which fills whole tiles of the kernels
_spare = threading.local()


@contextmanager
def lending(pool: Executor, cores: int) -> Iterator[None]:
    """Have `by_rows` use this many cores: the calling thread's, and others from a `pool` that has enough to spare."""
    _spare.pool, _spare.cores = pool, cores
    try:
        yield
    finally:
        vars(_spare).clear()


def by_rows[Result](work: Callable[[slice], Result], count: int) -> list[Result]:
    """Cut `count` rows into a part for each core that was lent, and return what `work` makes of each."""
    size = ROWS * math.ceil(count / ROWS / getattr(_spare, "cores", 1))
    first, *rest = (slice(start, min(start + size, count)) for start in range(0, count, size))
    others = [_spare.pool.submit(work, rows) for rows in rest]
    return [work(first), *(each.result() for each in others)]
