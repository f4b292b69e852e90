"""The three operations, which check their arguments and call the device's back end."""

import torch
from torch import Tensor

from cl_lightning.vim.scan.back_ends import PLAIN, BackEnd, back_end_for


def _back_end(layouts: str, *tensors: Tensor) -> BackEnd:
    """Kernels do not check their bounds, so a wrong shape must stop here. A rank's batch may be empty."""
    sizes: dict[str, int] = {}
    for layout, x in zip(layouts.split(), tensors, strict=True):
        if x.ndim != len(layout) or any(
            sizes.setdefault(a, n) != n or not (n or a == "b") for a, n in zip(layout, x.shape, strict=True)
        ):
            shapes = " ".join(str(tuple(each.shape)) for each in tensors)
            raise ValueError(f"Expected the shapes {layouts}, with none empty but the batch b, and got {shapes}.")
        if x.device != tensors[0].device:
            raise ValueError(f"Expected one device, but got {tensors[0].device} and {x.device}.")
    return back_end_for(tensors[0].device) if sizes["b"] and tensors[0].dtype != torch.float64 else PLAIN


def selective_scan(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor,
    reverse: bool = False, softplus: bool = False, bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Return yₜ = Cₜ · hₜ + D uₜ, where hₜ = exp(Δₜ A) hₜ₋₁ + Δₜ Bₜ uₜ, in the type of `u`.

    `u` and `delta` are (batch, L, E), `A` is (E, N), `B` and `C` are (batch, L, N), and `D` is (E). The sums are in
    float32, or in float64 for such inputs. With `reverse`, time runs from the last step to the first. Δ is `delta`
    plus a `bias` of (E), if there is one, and with `softplus` the softplus of that.
    """
    tensors = (u, delta, A, B, C, D, torch.zeros_like(D) if bias is None else bias)
    return _back_end("bLE bLE EN bLN bLN E E", *tensors).scan(*tensors, reverse, softplus)


def mean_decay(delta: Tensor, A: Tensor, softplus: bool = False) -> Tensor:
    """Return the mean over the E channels of exp(Δ A), as (batch, L, N) in float32, or float64 for such inputs."""
    return _back_end("bLE EN", delta, A).decay(delta, A, softplus)


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor, reverse: bool = False) -> Tensor:
    """Return the SiLU of each channel's causal convolution. The last of `weight`'s (E, W) taps meets the token."""
    return _back_end("bLE EW E", x, weight, bias).conv(x, weight, bias, reverse)
