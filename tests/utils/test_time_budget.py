from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cl_lightning.runs import folder
from cl_lightning.utils import time_budget


def saves(epoch_seconds, seconds_a_class):
    """Return when a run of ten tasks of 30 epochs saves, for how long in all, and when it ends."""
    clock, moments, spent = SimpleNamespace(now=0.0), [], 0.0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time_budget, "time", SimpleNamespace(monotonic=lambda: clock.now))
        chosen = time_budget.TimeBudget(0.0, folder.WORK_PER_SAVE)
        for epoch in range(300):
            clock.now, classes = clock.now + epoch_seconds, 10 * (epoch // 30 + 1)
            if chosen.is_due(classes, is_task_end=epoch % 30 == 29):
                with chosen.timing(classes):
                    clock.now, spent = clock.now + seconds_a_class * classes, spent + seconds_a_class * classes
                moments.append(epoch)
    return moments, spent, clock.now


def test_cheap_saves_come_after_each_task_and_each_minute():
    assert saves(0.1, 1e-5)[0] == list(range(29, 300, 30))
    assert saves(21, 1e-5)[0] == list(range(2, 300, 3))


@given(st.floats(0.01, 1000), st.floats(1e-4, 1))
def test_saves_after_the_first_stay_within_two_percent(epoch_seconds, seconds_a_class):
    moments, spent, seconds = saves(epoch_seconds, seconds_a_class)
    assert len(moments) == 1 or spent <= 0.02 * seconds
