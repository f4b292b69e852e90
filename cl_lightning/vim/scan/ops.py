"""The two operations, their gradients, and the choice of a back end."""

import importlib
import logging
from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from cl_lightning.vim.scan import plain

log = logging.getLogger(__name__)


@cache
def kernels_for(device_type: str) -> ModuleType | None:
    """Return the module whose kernels serve this kind of device, or None for plain PyTorch."""
    name = {"cpu": "numba", "cuda": "triton"}.get(device_type)
    if name is None or find_spec(name) is None:  # PyTorch brings Triton on Linux only
        log.info("The scan runs in plain PyTorch on %s.", device_type)
        return None
    log.info("The scan runs in %s on %s.", name, device_type)
    return importlib.import_module(f"{__package__}.{name}_kernels")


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


def _check_shapes(layouts: str, *tensors: Tensor) -> None:
    """Kernels do not check their bounds, so a wrong shape must stop here."""
    sizes: dict[str, int] = {}
    for layout, x in zip(layouts.split(), tensors, strict=True):
        if x.ndim != len(layout) or any(
            sizes.setdefault(a, n) != n or not n for a, n in zip(layout, x.shape, strict=True)
        ):
            shapes = " ".join(str(tuple(each.shape)) for each in tensors)
            raise ValueError(f"Expected the shapes {layouts} (b = batch) with no empty axis, but got {shapes}.")
        if x.device != tensors[0].device:
            raise ValueError(f"Expected one device, but got {tensors[0].device} and {x.device}.")


def selective_scan(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, reverse: bool = False
) -> Tensor:
    """Return yₜ = Cₜ · hₜ + D uₜ, where hₜ = exp(Δₜ A) hₜ₋₁ + Δₜ Bₜ uₜ, in the type of `u`.

    `u` and `delta` are (batch, L, E), `A` is (E, N), `B` and `C` are (batch, L, N), and `D` is (E). The sums are in
    float32, or in float64 for such inputs. With `reverse`, time runs from the last step to the first.
    """
    _check_shapes("bLE bLE EN bLN bLN E", u, delta, A, B, C, D)
    if u.dtype != torch.float64 and (kernels := kernels_for(u.device.type)):
        return Fused.apply(kernels.scan_forward, kernels.scan_backward, (reverse,), u, delta, A, B, C, D)
    precise = torch.promote_types(u.dtype, torch.float32)
    return plain.scan(u.to(precise), delta.to(precise), A, B, C, D, reverse).to(u.dtype)


def mean_decay(delta: Tensor, A: Tensor) -> Tensor:
    """Return the mean over the E channels of exp(Δ A), as (batch, L, N) in float32, or float64 for such inputs."""
    _check_shapes("bLE EN", delta, A)
    if delta.dtype != torch.float64 and (kernels := kernels_for(delta.device.type)):
        return Fused.apply(kernels.decay_forward, kernels.decay_backward, (), delta, A)
    return plain.decay(delta.to(torch.promote_types(delta.dtype, torch.float32)), A)
