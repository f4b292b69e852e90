import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from cl_lightning.kernels.int16 import Int16Linear


@given(st.integers(1, 40), st.integers(1, 70), st.integers(1, 50), st.sampled_from([1e-6, 1.0, 1e6]), st.booleans())
def test_it_is_a_linear_layer_of_any_shape_and_scale(rows, width, outputs, scale, swish):
    x, weight, bias = scale * torch.randn(2, rows, width), torch.randn(outputs, width) / scale, torch.randn(outputs)
    expected = F.linear(x.double(), weight.double(), bias.double())
    error = Int16Linear(weight, bias, swish)(x) - (F.silu(expected) if swish else expected)
    assert (error.abs() <= 2e-4 * x.norm(dim=2, keepdim=True) * weight.norm(dim=1) + 1e-4).all()


@pytest.mark.parametrize("row", [torch.ones(40_000), torch.eye(7)[3], -torch.eye(7)[6], torch.zeros(5)])
def test_the_largest_sums_do_not_overflow(row):
    found = Int16Linear(torch.stack([row, -row]), torch.zeros(2))(row[None])[0]
    torch.testing.assert_close(found, torch.stack([row @ row, -row @ row]), rtol=5e-3, atol=0)


def test_a_row_depends_on_no_other_and_keeps_its_nan():
    layer, x = Int16Linear(torch.randn(33, 900), torch.randn(33)), torch.randn(500, 900)
    x[7, 3] = torch.nan
    found = layer(x)
    assert found.isnan().any(1).nonzero().tolist() == [[7]]
    assert found[499].equal(layer(x[499:])[0])
