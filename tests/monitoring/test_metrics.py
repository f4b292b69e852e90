import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score

from cl_lightning.monitoring.metrics import Confusion, task_accuracies
from cl_lightning.tasks.scores import summarise


def test_summary_worked_by_hand():
    summary = summarise([[90], [80, 60], [70, 65, 50]], counts=[10, 30, 60])
    assert summary == pytest.approx(
        {"last": 56.5, "avg": (90 + 65 + 56.5) / 3, "aa": 185 / 3, "aia": (90 + 70 + 185 / 3) / 3, "fm": (20 + 0) / 2}
    )


def test_one_task_forgets_nothing():
    assert summarise([[75.0]], [4]) == {"last": 75, "avg": 75, "aa": 75, "aia": 75, "fm": 0}


def test_a_task_without_test_images_is_left_out():
    summary = summarise([[None], [None, 80], [None, 60, 40]], [0, 10, 10])
    assert summary == {"last": 50, "avg": 65, "aa": 50, "aia": 65, "fm": 20}


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.integers(0, 99))
def test_task_accuracy_agrees_with_scikit_learn(sizes, seed):
    torch.manual_seed(seed)
    logits, labels = torch.randn(50, sum(sizes)), torch.randint(sum(sizes), (50,))
    metric = Confusion()
    for part in torch.arange(50).split([20, 0, 30]):
        metric.update(logits[part], labels[part])
    for task, (accuracy, count) in enumerate(zip(*task_accuracies(metric.compute(), sizes), strict=True)):
        own = (labels >= sum(sizes[:task])) & (labels < sum(sizes[: task + 1]))
        assert count == own.sum()
        assert accuracy == (pytest.approx(100 * accuracy_score(labels[own], logits[own].argmax(1))) if count else None)
