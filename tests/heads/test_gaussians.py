import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cl_lightning.heads.gaussians import draw, fit_gaussian, shrunk


@given(st.integers(2, 30) | st.integers(250, 800), st.integers(2, 12), st.integers(0, 99))
def test_the_gaussian_is_numpys_mean_and_covariance(rows, width, seed):
    x = np.random.default_rng(seed).normal(3, 2, (rows, width))
    mean, factor = fit_gaussian(torch.from_numpy(x))
    np.testing.assert_allclose(mean, x.mean(0))
    np.testing.assert_allclose(factor @ factor.T, np.cov(x.T) + 1e-4 * np.eye(width), atol=1e-10)


@pytest.mark.parametrize("shrink", [False, True])
@pytest.mark.parametrize("rows", [1, 2])
def test_one_or_two_images_are_enough(rows, shrink):
    mean, factor = fit_gaussian(100 * torch.randn(rows, 512), shrink)
    assert draw([mean], [factor], torch.zeros(5, dtype=torch.long), torch.Generator()).isfinite().all()
    assert factor.diagonal().min() > 0.009


def test_shrinkage_worked_by_hand():
    assert shrunk(torch.tensor([[2.0, 1.0], [1.0, 4.0]])).tolist() == [[5, 2], [2, 7]]
    _, factor = fit_gaussian(torch.tensor([[0.0, 0.0], [2.0, 4.0]]), shrink=True)  # of [[2, 4], [4, 8]]
    np.testing.assert_allclose(factor @ factor.T, [[7, 8], [8, 13]], atol=1e-3)


def test_samples_follow_their_own_class():
    means, factors = (
        [torch.tensor([0.0, 5.0]), torch.tensor([-3.0, 1.0])],
        [torch.eye(2), torch.tensor([[1.0, 0], [2, 1]])],
    )
    labels = torch.randint(2, (40_000,))
    samples = draw(means, factors, labels, torch.Generator().manual_seed(0))
    for label, covariance in enumerate([[[1, 0], [0, 1]], [[1, 2], [2, 5]]]):
        np.testing.assert_allclose(samples[labels == label].mean(0), means[label], atol=0.05)
        np.testing.assert_allclose(samples[labels == label].T.cov(), covariance, atol=0.15)
