"""oneDNN's matrix products: of bytes, and of float32 in the hot loops.

PyTorch hands the latter to Intel's MKL, which leaves AVX-512 unused on AMD's processors. oneDNN is twice as fast there.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

IS_MKL_SLOW = torch.backends.cpu.get_cpu_capability() == "AVX512" and "AMD" in torch.cpu.get_capabilities()["cpu_name"]
LEAST_PRODUCTS = 2**22  # below which the call costs more than it saves


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        weight = weight if weight.T.is_contiguous() else weight.contiguous()  # with gaps, it is 200 times as slow
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), (for_x, for_weight) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            linear(grad, weight.T) if for_x else None,
            linear(grad.flatten(0, -2).T, x.flatten(0, -2).T) if for_weight else None,
        )


def pack_bytes(weight: Tensor) -> Tensor:
    return torch.ops.onednn.qlinear_prepack(weight, None)


def byte_product(x: Tensor, packed: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
    """Return x·weightᵀ × `scales` + `offsets` in float32, for unsigned bytes x and a packed weight of signed ones."""
    weight = packed, scales, torch.zeros(len(scales), dtype=torch.long), offsets
    return torch.ops.onednn.qlinear_pointwise(x, 1.0, 0, *weight, 1.0, 0, torch.float32, "none", [], "")


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Return x·weightᵀ, as `F.linear` does."""
    is_plain = x.is_cpu and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_worth_it = IS_MKL_SLOW and is_plain and x.numel() * len(weight) >= LEAST_PRODUCTS
    if is_worth_it and not (torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()):
        return _Linear.apply(x, weight)
    return F.linear(x, weight)
