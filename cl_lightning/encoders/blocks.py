"""A transformer block, rearranged for speed, in floats or in 8-bit integers."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cl_lightning.encoders.backends import Backend, dense

LINEARS = ("qkv", "mix", "widen", "narrow")
QUICK_GELU = 1.702  # QuickGELU(x) = x · sigmoid(1.702 x) = swish(1.702 x) / 1.702


class Block:
    """x += mix(attention(qkv(norm₁(x)))), then x += narrow(activation(widen(norm₂(x)))).

    `tensors` has each layer's `weight` and `bias`, and each norm's `eps`, as `packed` returns them.
    """

    def __init__(self, tensors: dict[str, Tensor], heads: int, activation: str, backend: Backend) -> None:
        stream, self.heads = torch.float16 if backend == "float16" else torch.float32, heads
        self.norms = [norm_arguments(tensors, name, stream) for name in ("norm1", "norm2")]
        fused = {"widen": "swish" if activation == "quick_gelu" else activation}
        self.qkv, self.mix, self.widen, self.narrow = (
            dense(tensors[f"{name}.weight"], tensors[f"{name}.bias"], backend, fused.get(name, "none"))
            for name in LINEARS
        )

    @staticmethod
    def packed(tensors: dict[str, Tensor], activation: str, backend: Backend) -> dict[str, Tensor]:
        """Turn a block's float32 tensors into those that `__init__` takes."""
        if activation == "quick_gelu":
            tensors = tensors | {key: tensors[key] * QUICK_GELU for key in ("widen.weight", "widen.bias")}
            tensors["narrow.weight"] = tensors["narrow.weight"] / QUICK_GELU
        if backend == "bfloat16":
            return tensors | {f"{name}.weight": tensors[f"{name}.weight"].bfloat16() for name in LINEARS}
        return tensors

    def __call__(self, x: Tensor, class_token_only: bool) -> Tensor:
        """Update the residual stream `x` (images, tokens, width) in place, and return it."""
        q, k, v = self.qkv(F.layer_norm(x, *self.norms[0])).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if class_token_only:
            q, x = q[:, :, :1], x[:, :1].contiguous()
        x += self.mix(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        x += self.narrow(self.widen(F.layer_norm(x, *self.norms[1])))
        return x


class Int8Block:
    """The same on a CPU with VNNI. Between two products, one pass rescales, adds or activates, and rounds."""

    def __init__(self, tensors: dict[str, Tensor], heads: int, activation: str, backend: Backend) -> None:
        from cl_lightning.kernels import attention, int8  # numba takes a while to import

        self.kernels, self.attention, self.heads, self.activation = int8, attention.attention, heads, activation
        norms = (norm_arguments(tensors, name, torch.float32) for name in ("norm1", "norm2"))
        self.norms = [(gain.numpy(), shift.numpy(), epsilon) for _, gain, shift, epsilon in norms]
        self.qkv, self.mix, self.widen, self.narrow = (
            int8.Int8Linear(*(tensors[f"{name}.{part}"] for part in ("weight", "scales", "bias"))) for name in LINEARS
        )

    @staticmethod
    def packed(tensors: dict[str, Tensor], activation: str, backend: Backend) -> dict[str, Tensor]:
        from cl_lightning.kernels.int8 import quantised

        tensors = dict(tensors)
        for name in LINEARS:
            tensors[f"{name}.weight"], tensors[f"{name}.scales"] = quantised(tensors[f"{name}.weight"])
        return tensors

    def __call__(self, x: Tensor, class_token_only: bool) -> Tensor:
        """One image at a time, whose tokens stay in the core's own cache."""
        int8, tokens = self.kernels, 1 if class_token_only else x.shape[1]
        for image in x.numpy():
            mixed = self.attention(self.qkv(int8.normed(image, *self.norms[0])), self.heads, tokens)
            int8.add_to(kept := image[:tokens], self.mix(int8.rounded(mixed)))
            int8.add_to(
                kept, self.narrow(int8.activated(self.widen(int8.normed(kept, *self.norms[1])), self.activation))
            )
        return x[:, :tokens]


def norm_arguments(
    tensors: dict[str, Tensor], name: str, dtype: torch.dtype
) -> tuple[torch.Size, Tensor, Tensor, float]:
    """Return what `layer_norm` takes after its input."""
    gain, shift, epsilon = (tensors[f"{name}.{part}"] for part in ("weight", "bias", "eps"))
    return gain.shape, gain.to(dtype), shift.to(dtype), epsilon.item()
