"""Linear layers in each device's fastest type. The encoders' only calls of PyTorch's private operators are here."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "gelu": F.gelu,
    "swish": lambda x: F.silu(x, inplace=True),
}


def fastest_dtype(device: torch.device) -> torch.dtype:
    """The type in which this device multiplies matrices soonest, and accurately enough (docs/encoder.md)."""
    if device.type != "cpu":
        return torch.float16 if device.type == "cuda" else torch.float32
    if torch.cpu.get_capabilities().get("avx512_bf16"):
        return torch.bfloat16
    return torch.int16 if torch.backends.cpu.get_cpu_capability() == "AVX2" else torch.float32


def dense(weight: Tensor, bias: Tensor, dtype: torch.dtype, activation: str = "none") -> Callable[[Tensor], Tensor]:
    """Return a linear layer with its activation. On the CPU, 16-bit weights are packed once and the two are fused."""
    activate = ACTIVATIONS[activation]
    if dtype == torch.int16:
        from cl_lightning.kernels.int16 import Int16Linear  # numba takes a while to import

        layer = Int16Linear(weight, bias, swish=activation == "swish")
        return layer if layer.swish else lambda x: activate(layer(x))
    weight, bias = weight.to(dtype), bias.to(dtype)
    if weight.is_cpu and dtype == torch.bfloat16 == fastest_dtype(weight.device):
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, 2048)
        algorithm = "none" if activation == "gelu" else ""  # the exact GELU, and not its approximation by tanh
        return lambda x: torch.ops.mkldnn._linear_pointwise(x.to(dtype), packed, bias, activation, [], algorithm)
    return lambda x: activate(F.linear(x.to(dtype), weight, bias))
