"""Our adapter under mamba-ssm's own autograd function: on its compiled kernel, and on its reference scan."""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import ModuleType

import pytest
import torch
from scan_checks import SHAPES, check, check_all, inputs, mamba_forgotten

from cl_lightning.vim import Vim
from cl_lightning.vim.scan import back_ends, selective_scan


class ReferenceKernel(ModuleType):
    """Stands in for the extension `selective_scan_cuda`, and refuses the types and layouts that it refuses."""

    reference = None
    backward_calls = 0

    def fwd(self, u, delta, A, B, C, D, z, bias, softplus):
        (batch, channels, length), states = u.shape, A.shape[1]
        assert u.dtype == delta.dtype == B.dtype == C.dtype != torch.float64
        assert A.dtype == D.dtype == bias.dtype == torch.float32
        assert (delta.shape, len(A), D.shape, bias.shape) == (u.shape, channels, (channels,), (channels,))
        assert B.shape == C.shape == (batch, 1, states, length)
        assert states <= 256
        assert all(x.stride(-1) == 1 or x.shape[-1] == 1 for x in (u, delta, B, C, D, bias))
        with torch.autocast("cpu", enabled=False):
            return self.reference(u, delta, A, B, C, D, z, bias, softplus), A.new_zeros(batch, channels, 1, 2 * states)

    def bwd(self, u, delta, A, B, C, D, z, bias, dy, states, y, dz, softplus, recompute):
        assert (dy.dtype, dy.shape) == (u.dtype, u.shape)
        self.backward_calls += 1
        leaves = [x.detach().requires_grad_() for x in (u, delta, A, B, C, D, bias)]
        with torch.enable_grad():
            return torch.autograd.grad(self.fwd(*leaves[:6], z, leaves[6], softplus)[0], leaves, dy)


@pytest.fixture
def kernel(device):
    """Choose mamba-ssm. On the CPU, the package's `__init__` is not run, since it imports transformers."""
    if not (package := find_spec("mamba_ssm")):
        pytest.skip("needs mamba-ssm, which docs/checking-a-gpu.md installs without a compiler")
    if device.type == "cuda":
        if not find_spec("selective_scan_cuda"):
            pytest.skip("needs mamba-ssm's compiled extension")
        back_ends.choose(device, "mamba-ssm")
        yield None
        return
    with mamba_forgotten(), pytest.MonkeyPatch.context() as patch:
        patch.setitem(back_ends.KERNELS, "cpu", ("mamba-ssm",))
        patch.setitem(sys.modules, "selective_scan_cuda", stand_in := ReferenceKernel("selective_scan_cuda"))
        sys.modules["mamba_ssm"] = module_from_spec(package)
        stand_in.reference = import_module("mamba_ssm.ops.selective_scan_interface").selective_scan_ref
        back_ends.choose(device, "mamba-ssm")
        stand_in.backward_calls = 0
        yield stand_in


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("shape", [*SHAPES, (1, 3, 2, 257)])
def test_values_and_gradients_match_float64(shape, reverse, device, kernel):
    check_all(shape, 1, reverse, device)


def test_mixed_types_and_strided_inputs_under_autocast(device, kernel):
    u, delta, A, B, C, D = inputs((2, 21, 40, 4), device=device)
    bias = torch.rand(80, device=device)[::2]
    with torch.autocast(device.type, torch.bfloat16):
        check(lambda *x: selective_scan(*x[:6], bias=x[6]), [u.bfloat16(), delta, A, B.bfloat16(), C, D, bias], 2e-2)


def test_vim_has_the_gradients_that_it_has_in_plain_pytorch(device, kernel):
    network = Vim(3, width=8, depth=2, patch_size=4, image_size=8, states=4).to(device)
    images, gradients = torch.randn(3, 3, 8, 8).to(device), []
    for name in ("mamba-ssm", "plain"):
        back_ends.choose(device, name)
        gradients.append(torch.autograd.grad(network(images).logits.square().sum(), [*network.parameters()]))
    for found, expected in zip(*gradients, strict=True):
        assert (found - expected).abs().max() <= 1e-3 * expected.abs().max()
    assert kernel is None or kernel.backward_calls == 4  # two blocks, in both directions
