import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import scan_checks
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scan_checks import SHAPES, check, check_all, inputs
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cl_lightning.vim.scan import back_ends, causal_conv, mean_decay, selective_scan


@pytest.fixture(params=["our kernels", "plain"])
def back_end(request, device):
    """By name, so that kernels which fail are not replaced by the next back end."""
    kernels = "numba" if device.type == "cpu" else "triton"
    back_ends.choose(device, "plain" if request.param == "plain" else kernels)


@pytest.mark.parametrize("reverse", [False, True])
def test_the_oracle_is_the_unrolled_sum(reverse):
    u, delta, A, B, C, D = (x.double() for x in inputs((1, 18, 3, 2)))
    expected = D * u
    for t in range(18):
        for s in range(t, 18) if reverse else range(t + 1):
            between = delta[0, t:s] if reverse else delta[0, s + 1 : t + 1]
            kernel = ((between.sum(0)[:, None] * A).exp() * B[0, s] * C[0, t]).sum(1)
            expected[0, t] += kernel * delta[0, s] * u[0, s]
    torch.testing.assert_close(selective_scan(u, delta, A, B, C, D, reverse), expected)
    torch.testing.assert_close(mean_decay(delta, A), (delta[..., None] * A).exp().mean(2))


@pytest.mark.parametrize(("steepness", "reverse"), [(1, False), (1e-3, True), (300, True)])
@pytest.mark.parametrize("shape", [*SHAPES, (2, 197, 64, 16)])
def test_values_and_gradients_match_float64(shape, steepness, reverse, device, back_end):
    check_all(shape, steepness, reverse, device)


@given(st.tuples(st.integers(1, 3), st.integers(1, 20), st.integers(1, 300), st.integers(1, 20)), st.booleans())
def test_any_shape(shape, reverse):
    check_all(shape, 1, reverse)


def test_strided_half_precision_inputs_under_autocast(device, back_end):
    u, delta, A, B, C, D = inputs((2, 21, 40, 4), device=device)
    u, delta, B, C = (x.bfloat16().mT.contiguous().mT for x in (u, delta, B, C))
    with torch.autocast(device.type, torch.bfloat16):
        assert (selective_scan(u, delta, A, B, C, D).dtype, mean_decay(delta, A).dtype) == (u.dtype, torch.float32)
        check(selective_scan, [u, delta, A, B, C, D], tolerance=1e-2)
        check(mean_decay, [delta, A], tolerance=1e-2)


@pytest.mark.parametrize("reverse", [False, True])
def test_the_convolutions_oracle_is_pytorchs_on_flipped_tokens(reverse):
    x, weight, bias = torch.randn(2, 7, 3).double(), torch.randn(3, 4).double(), torch.randn(3).double()
    tokens = (x.flip(1) if reverse else x).mT
    expected = F.silu(F.conv1d(tokens, weight[:, None], bias, padding=3, groups=3)[..., :7]).mT
    torch.testing.assert_close(causal_conv(x, weight, bias, reverse), expected.flip(1) if reverse else expected)


def test_a_rank_with_no_images_gets_zero_gradients():
    tensors = [(x[:0] if x.ndim == 3 else x).requires_grad_() for x in inputs((1, 5, 3, 4))]
    assert not any(grad.any() for grad in torch.autograd.grad(selective_scan(*tensors).sum(), tensors))


def test_the_kernels_keep_to_pytorchs_threads():
    code = "from scan_checks import *; torch.set_num_threads(1); selective_scan(*inputs(SHAPES[0])); "
    code += "import numba; assert torch.get_num_threads() == numba.get_num_threads() == 1"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(scan_checks.__file__).parent)


def test_a_nan_gets_through(device):
    tensors = inputs((1, 4, 3, 2), device=device)
    tensors[2][1, 0] = math.nan
    assert selective_scan(*tensors).isnan().all(1).tolist() == [[False, True, False]]


def test_no_tensor_has_the_size_of_all_states(device, back_end):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max([self.size, *(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))])
            return result

    def keep(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes() // 4
        return x

    shape, saved = (2, 197, 64, 16), {}
    tensors = [x.requires_grad_() for x in inputs(shape, device=device)]
    with Largest() as largest, torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        (selective_scan(*tensors).sum() + mean_decay(*tensors[1:3]).sum()).backward()
    assert 0 < largest.size < math.prod(shape) / 4
    assert 0 < sum(saved.values()) < math.prod(shape) / 3


def test_a_wrong_shape_is_refused_before_a_kernel_runs():
    u, delta, A, B, C, D = inputs((2, 5, 3, 4))
    with pytest.raises(ValueError, match=r"\(4, 3\)"):
        selective_scan(u, delta, A.T, B, C, D)


@pytest.mark.parametrize("job", ["interpret", "80", "90"])
def test_triton_kernels_run_in_the_interpreter_and_compile_for_sm_80_and_sm_90(job):
    pytest.importorskip("triton", reason="needs Triton, which PyTorch brings on Linux")
    environment = os.environ | {"TRITON_INTERPRET": str(int(job == "interpret"))}
    subprocess.run([sys.executable, scan_checks.__file__, job], check=True, env=environment)
