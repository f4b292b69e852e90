"""The three operations, and the choice of a back end."""

import importlib
import logging
from functools import cache
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

from cl_lightning.vim.scan import plain

log = logging.getLogger(__name__)

# For each kind of device, the back ends in order of choice, with the modules that each needs. mamba-ssm imports
# without its compiled extension, but cannot scan then. PyTorch brings Triton on Linux only.
BACK_ENDS = {
    "cpu": {"cpu": ["numba"]},
    "cuda": {"mamba": ["mamba_ssm", "selective_scan_cuda", "triton"], "cuda": ["triton"]},
}


@cache
def back_end_for(device_type: str) -> ModuleType:
    """Return the module whose `scan`, `decay` and `conv` serve this kind of device."""
    usable = (name for name, needs in BACK_ENDS.get(device_type, {}).items() if all(map(find_spec, needs)))
    back_end = importlib.import_module(f"{__package__}.{next(usable, 'plain')}")
    log.info("The scan runs in %s on %s. New kernels are compiled at their first use.", back_end.NAME, device_type)
    return back_end


def _back_end(layouts: str, *tensors: Tensor) -> ModuleType:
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
    return back_end_for(tensors[0].device.type) if sizes["b"] and tensors[0].dtype != torch.float64 else plain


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
