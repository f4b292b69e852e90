import pytest
from hypothesis import given
from hypothesis import strategies as st

from cl_lightning.tasks.scenario import EpochSchedule, Scenario, task_sizes
from cl_lightning.utils.errors import InputError
from cl_lightning.utils.seeding import stable_hash


@pytest.mark.parametrize(
    ("classes", "base", "increment", "sizes"),
    [(100, 0, 20, (20,) * 5), (100, 50, 10, (50,) + (10,) * 5), (7, 0, 3, (3, 3, 1)), (4, 4, 2, (4,)), (3, 0, 9, (3,))],
)
def test_task_sizes(classes, base, increment, sizes):
    assert task_sizes(classes, base, increment) == sizes


def test_a_base_task_cannot_exceed_the_data():
    with pytest.raises(InputError, match="only 4 classes"):
        task_sizes(4, 5, 1)


@given(st.integers(1, 60), st.integers(0, 60), st.integers(1, 60))
def test_tasks_teach_each_class_once_in_order(classes, base, increment):
    scenario = Scenario(tuple(map(str, range(classes))), task_sizes(classes, min(base, classes), increment))
    assert [label for task in range(len(scenario)) for label in scenario.labels(task)] == list(range(classes))
    assert min(scenario.task_sizes) > 0


@given(st.lists(st.integers(1, 5), min_size=1, max_size=6))
def test_each_epoch_belongs_to_its_task(epochs):
    schedule = EpochSchedule(epochs)
    expected = [task for task, count in enumerate(epochs) for _ in range(count)]
    assert [schedule.task_of(epoch) for epoch in range(schedule.total + 1)] == [*expected, len(epochs) - 1]


def test_the_hash_behind_all_splits_is_the_head_of_sha256():
    assert stable_hash("abc") == 0xBA7816BF8F01CFEA >> 1  # the test vector of FIPS 180
