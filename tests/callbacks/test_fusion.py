from functools import partial

import numpy as np
import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st

from cl_lightning.callbacks import GfmFusion, RapfFusion
from cl_lightning.callbacks.clip.gfm_fusion import quantile_fusion
from cl_lightning.callbacks.clip.rapf_fusion import singular_basis_fusion
from cl_lightning.tasks import Mechanism


def test_equations_3_to_5_worked_by_hand():
    old, new = torch.ones(5), torch.tensor([1.0, 2.0, -1.0, 7.0, 11.0])
    # |Δ| = 0, 1, 2, 6, 10, so Γ = 0.5, 0.6, 0.7, 1.1, 1.5, and its 0.9 quantile is 1.34.
    assert quantile_fusion(old, new, 0.5, 0.9)[0].tolist() == pytest.approx([1, 1.6, -0.4, 7, 1])
    assert quantile_fusion(old, new, 0.5, 1.0)[0].tolist() == pytest.approx([1, 1.6, -0.4, 7, 11])


@given(st.integers(0, 99), st.floats(0, 1), st.floats(0, 1))
def test_quantile_fusion_is_the_papers_case_by_case_form(seed, offset, quantile):
    old, new = np.random.default_rng(seed).normal(size=(2, 6, 6))
    gamma = abs(new - old) / abs(new - old).max() + offset
    share = np.minimum(1, gamma)
    expected = np.where(gamma <= np.quantile(gamma, quantile), (1 - share) * old + share * new, old)
    np.testing.assert_allclose(quantile_fusion(torch.tensor(old), torch.tensor(new), offset, quantile)[0], expected)


@given(st.integers(0, 99), st.floats(0, 1))
def test_singular_basis_fusion_mixes_coordinates_in_the_old_basis(seed, offset):
    old, new = np.random.default_rng(seed).normal(size=(2, 5, 5))
    u, sigma, vt = np.linalg.svd(old)
    before, after = np.diag(sigma) @ vt, np.linalg.solve(u, new)
    share = np.minimum(1, abs(after - before) / abs(after - before).max() + offset)
    found = singular_basis_fusion(torch.tensor(old), torch.tensor(new), offset)
    np.testing.assert_allclose(found, u @ (share * after + (1 - share) * before), atol=1e-10)


@pytest.mark.parametrize("fusion", [GfmFusion(), RapfFusion()])
def test_no_change_fuses_to_no_change(fusion):
    weight = torch.randn(4, 4)
    assert torch.equal(fusion.fuse(None, weight, weight.clone()), weight)


@pytest.mark.parametrize(
    ("fusion", "fuse"),
    [
        (GfmFusion(0.5, 0.9), lambda old, new: quantile_fusion(old, new, 0.5, 0.9)[0]),
        (RapfFusion(0.3), partial(singular_basis_fusion, offset=0.3)),
    ],
)
def test_fusion_precedes_scoring_and_spares_the_first_task(features, fusion, fuse):
    trained, scored = [], []

    class Watch(Mechanism):
        def on_task_end(self, module):
            trained.append(module.fmm.general.clone())

        def on_validation_batch_start(self, trainer, module, *_):
            scored.append(module.fmm.general.clone())

    toys.train(features, Watch(), fusion)
    assert torch.equal(scored[0], trained[0])
    for task in (1, 2):
        assert not torch.equal(scored[task], trained[task])
        assert torch.equal(scored[task], fuse(scored[task - 1], trained[task]))
