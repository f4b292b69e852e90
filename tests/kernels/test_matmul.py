import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cl_lightning.kernels import matmul


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@given(st.lists(st.integers(1, 9), min_size=1, max_size=2), st.integers(1, 20), st.integers(1, 20), st.booleans())
def test_the_product_and_two_orders_of_its_gradient_are_the_plain_ones(rows, width, outputs, has_gaps):
    x, weight = (torch.randn(*shape, width + 3 * has_gaps)[..., :width] for shape in (rows, [outputs]))

    def derivatives(multiply, x, weight):
        y = multiply(x.requires_grad_(), weight.requires_grad_())
        first = torch.autograd.grad(y.sin().sum(), (x, weight), create_graph=True)
        return [each.float() for each in (y, *first, *torch.autograd.grad(first[0].sum(), weight))]

    expected = derivatives(lambda x, weight: x @ weight.T, x.double(), weight.double())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matmul, "IS_MKL_SLOW", True)
        patch.setattr(matmul, "LEAST_PRODUCTS", 1)
        found = derivatives(matmul.linear, x, weight)
    assert "_Linear" in found[0].grad_fn.name()
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)
