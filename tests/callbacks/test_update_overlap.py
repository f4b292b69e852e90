import numpy as np
import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import subspace_angles

from cl_lightning.callbacks import Hlm
from cl_lightning.callbacks.clip.hlm import spectrum
from cl_lightning.callbacks.clip.update_overlap import UpdateOverlap, overlap, update_subspace


@given(st.integers(0, 99), st.integers(1, 6))
def test_the_overlap_is_the_mean_squared_cosine_of_scipys_principal_angles(seed, rank):
    changes = np.random.default_rng(seed).normal(size=(2, 8, 8))
    angles = subspace_angles(*(np.linalg.svd(change)[2][:rank].T for change in changes))
    first, second = (update_subspace(torch.tensor(change), rank) for change in changes)
    assert overlap(first, second) == pytest.approx(np.mean(np.cos(angles) ** 2))
    assert overlap(first, first) == pytest.approx(1)


def test_it_sees_the_whole_module_and_changes_nothing(features):
    watched, plain = toys.train(features, hlm := Hlm(), watcher := UpdateOverlap())[0], toys.train(features, Hlm())[0]
    assert watched.fmm.matrix().equal(plain.fmm.matrix())
    assert [*watcher.subspaces] == [0, 1, 2]
    hierarchical = 2 * (watched.fmm.fixed - torch.eye(toys.WIDTH))
    np.testing.assert_allclose(spectrum(hlm.components, hlm.base), np.linalg.svd(hierarchical)[1][:3], atol=1e-5)
    watched.fmm.current.up.data.normal_(), watched.fmm.current.down.data.normal_()
    x = torch.randn(3, toys.WIDTH)
    torch.testing.assert_close(x @ watched.fmm.matrix().T, watched.fmm(x))
