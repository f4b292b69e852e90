"""Gives a pair of kernels a gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


class Fused(torch.autograd.Function):
    """Joins a forward kernel to its backward one. Only the inputs are kept: the backward kernel recomputes the rest."""

    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, options: tuple, *inputs: Tensor) -> Tensor:
        inputs = tuple(x.contiguous() for x in inputs)
        ctx.save_for_backward(*inputs)
        ctx.kernel, ctx.options = backward, options
        return forward(*inputs, *options)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.kernel(grad.contiguous(), *ctx.saved_tensors, *ctx.options)
