import pytest
import torch
import torch.nn.functional as F

from cl_lightning.encoders.backends import dense, exact_backend


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(("name", "activation"), [("none", torch.clone), ("gelu", F.gelu), ("swish", F.silu)])
def test_pytorchs_private_operators_still_pack_and_fuse(name, activation):
    x, weight, bias = (torch.randn(size).bfloat16() for size in ((2, 5, 16), (24, 16), (24,)))
    if exact_backend(x.device) != "bfloat16":  # they cannot run here, but their arguments can be checked
        operators = torch.ops.mkldnn._reorder_linear_weight, torch.ops.mkldnn._linear_pointwise
        assert [len(each.default._schema.arguments) for each in operators] == [2, 6]
    expected = activation(F.linear(x.float(), weight.float(), bias.float()))
    torch.testing.assert_close(dense(weight, bias, "bfloat16", name)(x).float(), expected, atol=0.02, rtol=0.02)
