import numpy as np
import pytest
import scipy.linalg
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from cl_lightning.encoders.backends import has_int8
from cl_lightning.kernels import int8
from cl_lightning.kernels.attention import attention
from cl_lightning.kernels.bytes import OnednnProduct, fastest_product

TURN = torch.tensor(np.kron(scipy.linalg.hadamard(8), np.eye(16))).float()
widths, seeds = st.integers(1, 20).map(lambda n: 16 * n), st.integers(0, 99)


def assert_rounds(found, x, slack=0.51):
    turned = (F.pad(x, (0, -x.shape[1] % 128)).unflatten(1, (-1, 128)) @ TURN).flatten(1)
    steps = torch.from_numpy(found.steps)[:, None]
    torch.testing.assert_close(steps[:, 0], turned.abs().amax(1) / 127, rtol=2e-3, atol=1e-12)
    assert (torch.from_numpy(found.levels[: len(x)]) - 128.0 - turned / steps).abs().max() < slack


def product_of(x):
    steps, (scale, offset, bias) = torch.rand(len(x)) + 0.5, (columns := torch.rand(3, x.shape[1]) + 0.5)
    return int8.Product((((x - bias) / steps[:, None] - offset) / scale).numpy(), steps.numpy(), columns.numpy())


@given(st.integers(1, 5), widths, st.sampled_from([0, 1e-6, 1, 1e6]), seeds)
def test_each_row_is_turned_and_rounded_to_its_own_255_levels(rows, width, size, seed):
    torch.manual_seed(seed)
    x = size * torch.randn(rows, width) * torch.rand(rows, 1)
    assert_rounds(int8.rounded(x.numpy()), x)


@given(st.integers(1, 5), widths, seeds)
def test_the_fused_passes_are_pytorchs_norm_activations_and_sum(rows, width, seed):
    torch.manual_seed(seed)
    x, (gain, shift) = 3 * torch.randn(rows, width) + 1, torch.randn(2, width)
    assert_rounds(int8.normed(x.numpy(), gain.numpy(), shift.numpy(), 0.1), F.layer_norm(x, [width], gain, shift, 0.1))
    assert_rounds(int8.activated(product_of(x), "gelu"), F.gelu(x), slack=0.55)
    assert_rounds(int8.activated(product_of(x), "quick_gelu"), x * (1.702 * x).sigmoid(), slack=0.55)
    int8.add_to(stream := np.ones((rows, width), np.float32), product_of(x))
    torch.testing.assert_close(torch.from_numpy(stream), x + 1)


@pytest.mark.skipif(not has_int8(torch.device("cpu")), reason="needs a CPU with VNNI")
@pytest.mark.parametrize("width", [48, 768])
def test_a_layer_is_close_even_with_an_outlying_channel_and_no_row_depends_on_another(width):
    x, weight, bias = torch.randn(40, width), torch.randn(32, width), torch.randn(32)
    x[:, 5] *= 20
    layer, expected = int8.Int8Linear(*int8.quantised(weight), bias), F.linear(x, weight, bias)
    found, alone = torch.zeros(40, 32), torch.zeros(1, 32)
    int8.add_to(found.numpy(), layer(int8.rounded(x.numpy())))
    int8.add_to(alone.numpy(), layer(int8.rounded(x[7:8].numpy())))
    assert (found - expected).norm() < 0.015 * expected.norm()
    assert alone.equal(found[7:8])


@pytest.mark.skipif(not has_int8(torch.device("cpu")), reason="needs a CPU with VNNI")
@pytest.mark.parametrize("product", dict.fromkeys([OnednnProduct, fastest_product()]))
@given(st.integers(1, 4), st.sampled_from([128, 3072]), widths, seeds)
def test_pytorchs_product_and_the_fastest_are_exact(product, tiles, inputs, outputs, seed):
    torch.manual_seed(seed)
    x, weight = torch.randint(256, (6 * tiles, inputs)), torch.randint(-127, 128, (outputs, inputs))
    x[0], weight[0] = 255, 127
    found = product(weight.to(torch.int8))(x.to(torch.uint8).numpy())
    assert torch.from_numpy(found[:, :outputs]).equal((x @ weight.T).float())


@pytest.mark.parametrize("tokens", [197, 1370])
def test_even_attention_gives_the_mean(tokens):
    qkv = torch.cat([torch.zeros(tokens, 32), torch.ones(tokens, 16)], dim=1)
    np.testing.assert_allclose(attention(product_of(qkv), 1, range(1)), 1, atol=3e-3)


@example(257, 2, 64, 1, slice(None), 4, 0)
@example(1370, 1, 64, 1, slice(None), 0, 0)
@given(
    st.integers(1, 70),
    st.integers(1, 3),
    st.sampled_from([16, 48, 64]),
    st.sampled_from([0.1, 1, 8]),
    st.sampled_from([slice(1), slice(None), slice(-13, None)]),
    st.sampled_from([0, 4]),
    seeds,
)
def test_attention_is_pytorchs(tokens, heads, size, spread, queries, most_bias, seed):
    torch.manual_seed(seed)
    qkv, bias = spread * torch.randn(tokens, 3 * heads * size), most_bias * torch.rand(tokens)
    q, k, v = qkv.double().view(tokens, 3, heads, size).permute(1, 2, 0, 3)
    expected = F.scaled_dot_product_attention(q, k, v, bias.double()[None]).transpose(0, 1).flatten(1)
    found = torch.from_numpy(attention(product_of(qkv), heads, range(tokens)[queries], bias.numpy())).double()
    torch.testing.assert_close(found, expected[queries], atol=3e-3 * spread**2 + 1e-3, rtol=0)
