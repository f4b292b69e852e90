"""The back ends of an encoder's linear layers, and which of them a device has. docs/encoder.md lists them."""

from collections.abc import Callable
from functools import cache
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from cl_lightning.kernels.matmul import byte_product, pack_bytes

Backend = Literal["float32", "float16", "bfloat16", "int16", "int8"]
HALF_TYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "gelu": F.gelu,
    "swish": lambda x: F.silu(x, inplace=True),
}


@cache
def has_int8(device: torch.device) -> bool:
    """It takes VNNI, which all CPUs with AMX have too. Where oneDNN is kept from that, its sums of bytes saturate."""
    if device.type != "cpu" or not any(map(torch.cpu.get_capabilities().get, ("avx512_vnni", "avx_vnni"))):
        return False
    x, weight = torch.full((32, 128), 255, dtype=torch.uint8), torch.full((32, 128), 127, dtype=torch.int8)
    return bool(byte_product(x, pack_bytes(weight), torch.ones(32), torch.zeros(32)).eq(128 * 255 * 127).all())


def exact_backend(device: torch.device) -> Backend:
    """Return the device's fastest back end among those that need no check of the encoder."""
    if device.type != "cpu":
        return "float16" if device.type == "cuda" else "float32"
    if torch.cpu.get_capabilities().get("avx512_bf16"):
        return "bfloat16"
    return "int16" if torch.backends.cpu.get_cpu_capability() == "AVX2" else "float32"


def dense(weight: Tensor, bias: Tensor, backend: Backend, activation: str = "none") -> Callable[[Tensor], Tensor]:
    """Return a linear layer with its activation. On the CPU, 16-bit weights are packed once and the two are fused."""
    activate, dtype = ACTIVATIONS[activation], HALF_TYPES.get(backend, torch.float32)
    if backend == "int16":
        from cl_lightning.kernels.int16 import Int16Linear  # numba takes a while to import

        layer = Int16Linear(weight, bias, swish=activation == "swish")
        return layer if layer.swish else lambda x: activate(layer(x))
    weight, bias = weight.to(dtype), bias.to(dtype)
    if weight.is_cpu and backend == "bfloat16" == exact_backend(weight.device):
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, 2048)
        algorithm = "none" if activation == "gelu" else ""  # the exact GELU, and not its approximation by tanh
        return lambda x: torch.ops.mkldnn._linear_pointwise(x.to(dtype), packed, bias, activation, [], algorithm)
    return lambda x: activate(F.linear(x.to(dtype), weight, bias))
