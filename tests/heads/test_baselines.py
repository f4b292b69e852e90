"""SimpleCIL and RanPAC, against scikit-learn."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.neighbors import NearestCentroid

from cl_lightning.data.sources.features import read_features
from cl_lightning.heads import RanPac, SimpleCil, Task, ranpac


def task_of(features, labels, classes):
    return Task(features, labels, [*map(str, range(classes))], torch.arange(len(labels)), None, 0)


@pytest.mark.parametrize("increment", [1, 4])
def test_simplecil_is_the_cosine_to_the_means_of_raw_features(increment, tmp_path):
    data = read_features(root := toys.write_features(tmp_path / "uneven", train=[1, 5, 30, 2, 9, 14]))
    module, _ = toys.train_head(root, SimpleCil(scale=2), increment=increment)
    means = NearestCentroid().fit(data.train.features(), data.train.labels).centroids_
    expected = 2 * cosine_similarity(data.test.features(), means)
    np.testing.assert_allclose(module.head(data.test.features()), expected, atol=1e-5)


@pytest.mark.parametrize("increment", [1, 4])
def test_ranpac_is_ridge_regression_on_all_tasks_at_once(increment, features, monkeypatch):
    monkeypatch.setattr(ranpac, "ROWS_AT_ONCE", 7)
    head, data = (
        toys.train_head(features, RanPac(300, ridge=50, scale=1), increment=increment)[0].head,
        read_features(features),
    )
    phi, fresh = ((split.features() @ head.projection.T).relu().double() for split in (data.train, data.test))
    expected = Ridge(50, fit_intercept=False).fit(phi, F.one_hot(data.train.labels)).predict(fresh)
    np.testing.assert_allclose(head(data.test.features()), expected, atol=2e-3)
    assert (head.projection.mean(), head.projection.std()) == pytest.approx((0, 1), abs=0.05)


@given(st.integers(2, 30), st.integers(1, 40), st.integers(0, 99))
def test_the_held_out_errors_are_those_of_one_regression_for_each_ridge(fitted, width, seed):
    torch.manual_seed(seed)
    phi, targets, ridges = torch.rand(fitted + 5, width).double(), torch.rand(fitted + 5, 3), [1e-3, 1.0, 1e3]
    fits = (Ridge(ridge, fit_intercept=False).fit(phi[:fitted], targets[:fitted]) for ridge in ridges)
    expected = [np.square(fit.predict(phi[fitted:]) - targets[fitted:].numpy()).sum() for fit in fits]
    np.testing.assert_allclose(ranpac.held_out_errors(phi, targets, fitted, torch.tensor(ridges)), expected, rtol=1e-4)


def test_noisy_labels_choose_a_larger_ridge_and_a_few_more_images_keep_it():
    features, chosen = torch.randn(400, 8), []
    for labels in (features[:, :4].argmax(1), torch.randint(4, (400,))):
        (head := RanPac(200)).build(5, 8)
        head.fit(task_of(features, labels, 4))
        head.fit(task_of(features[:3] + 9, torch.full((3,), 4), 5))
        chosen.append(head.ridges)
    assert chosen[0][0] == chosen[0][1] < chosen[1][0] == chosen[1][1]


@pytest.mark.parametrize("counts", [[1] * 150, [200], [3, 3]])
def test_a_task_that_cannot_choose_the_ridge_takes_one_that_suits_the_features(counts):
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    (head := RanPac(200)).build(len(counts), 8)
    head.fit(task_of(features := 5 * torch.randn(len(labels), 8), labels, len(counts)))
    expected = 0.1 * (features @ head.projection.T).relu().square().sum(1).mean().item()
    assert (head.chosen, head.ridges) == (None, [pytest.approx(expected, rel=1e-4)])


@given(st.lists(st.sampled_from([1, 2, 60]), min_size=1, max_size=4), st.sampled_from([0, 1e-3, 30]), st.booleans())
def test_ranpac_is_finite_with_lone_images_and_copies(counts, size, are_copies):
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    features = size * (torch.randn(len(counts), 6)[labels] + (0 if are_copies else torch.randn(len(labels), 6)))
    (head := RanPac(400)).build(len(counts), 6)
    head.fit(task_of(features, labels, len(counts)))
    assert head(features).isfinite().all()
