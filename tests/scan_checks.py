"""Checks of a scan against float64. Run as a script, it checks the Triton kernels without a GPU."""

import sys
from contextlib import contextmanager

import torch

from cl_lightning.vim.scan import back_ends, causal_conv, mean_decay, selective_scan

SHAPES = [(1, 1, 1, 1), (2, 19, 37, 5), (1, 9, 130, 16)]  # batch, L, E, N


def inputs(shape, steepness=1.0, device="cpu"):
    """Return u, delta, A, B, C and D. `steepness` scales |ΔA|, which is 0.001 to 10 without it."""
    (batch, length, channels, states), generator = shape, torch.Generator().manual_seed(sum(shape))
    u, B, C = (torch.randn(batch, length, width, generator=generator) for width in (channels, states, states))
    delta = 10 ** (3 * torch.rand(u.shape, generator=generator) - 3)
    A = -steepness * 10 ** torch.rand(channels, states, generator=generator)
    return [x.to(device) for x in (u, delta, A, B, C, torch.randn(channels, generator=generator))]


def check(operation, tensors, tolerance=1e-4, **options):
    """Compare the value and every gradient with float64's, relative to the largest of each."""

    def run(tensors):
        tensors = [x.detach().requires_grad_() for x in tensors]
        y = operation(*tensors, **options)
        weights = torch.randint(-8, 8, y.shape, generator=torch.Generator().manual_seed(0)) / 8
        return y, *torch.autograd.grad(y, tensors, weights.to(y))

    for index, (found, exact) in enumerate(zip(run(tensors), run([x.cpu().double() for x in tensors]), strict=True)):
        error = (found.cpu().double() - exact).abs().max()
        assert error <= tolerance * exact.abs().max() + 1e-12, f"output {index} is off by {error:.1e}"


def check_all(shape, steepness, reverse, device="cpu"):
    tensors = inputs(shape, steepness, device)
    check(selective_scan, tensors, reverse=reverse)
    check(mean_decay, tensors[1:3])
    u, delta, A, B, C, D = tensors
    raw = delta.log() + 4 * u  # from far below softplus's bend to far above it
    check(lambda *x: selective_scan(*x[:6], reverse, softplus=True, bias=x[6]), [u, raw, A, B, C, D, -D])
    check(mean_decay, [raw, A], softplus=True)
    check(causal_conv, [u, A[:, :4] / 5, D], reverse=reverse)


@contextmanager
def mamba_forgotten():
    """Have mamba-ssm and our adapter imported and tried anew, inside the block and after it."""

    def forget():
        back_ends.fault.cache_clear()
        names = [name for name in sys.modules if name.startswith(("mamba_ssm", "cl_lightning.vim.scan.mamba"))]
        return {name: sys.modules.pop(name) for name in names}

    imported = forget()
    try:
        yield
    finally:
        forget()
        sys.modules.update(imported)


def interpret():
    back_ends.KERNELS["cpu"] = back_ends.KERNELS["cuda"]
    back_ends.choose(torch.device("cpu"), "triton")
    for shape, steepness, reverse in zip(SHAPES, (1, 1, 300), (False, True, False), strict=True):
        check_all(shape, steepness, reverse)
    check(mean_decay, inputs((3, 23, 3, 2))[1:3])  # more rows than one program takes


def compile_for(architecture):
    import triton
    from triton.backends.compiler import GPUTarget

    from cl_lightning.vim.scan import cuda
    from cl_lightning.vim.scan import triton_kernels as module

    constants = {"REVERSE": True, "TILE": cuda.TILE, "STATES": 16, "CHUNK": cuda.CHUNK, "ROWS": 8}
    for kernel in (module.scan_forward, module.scan_backward, module.decay_forward, module.decay_backward):
        kinds = dict.fromkeys("LENR", "i32") | dict.fromkeys(constants, "constexpr")
        signature = {name: kinds.get(name, "*fp32") for name in kernel.arg_names}
        source = triton.compiler.ASTSource(kernel, signature, {k: v for k, v in constants.items() if k in signature})
        assert triton.compile(source, GPUTarget("cuda", architecture, 32), {"num_warps": 1}).asm["cubin"]


if __name__ == "__main__":
    interpret() if sys.argv[1] == "interpret" else compile_for(int(sys.argv[1]))
