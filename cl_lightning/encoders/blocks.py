"""A transformer block, rearranged for speed, in floats or in 8-bit integers."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cl_lightning.encoders.backends import Backend, dense
from cl_lightning.utils.cores import by_rows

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

    def attend(self, x: Tensor, class_token_only: bool, bias: Tensor | None) -> Tensor:
        """Update the residual stream `x` (images, tokens, width) in place, and return it.

        `bias` (images, tokens) is added to the scores of each key.
        """
        q, k, v = self.qkv(F.layer_norm(x, *self.norms[0])).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if class_token_only:
            q, x = q[:, :, :1], x[:, :1].contiguous()
        mask = None if bias is None else bias[:, None, None].to(q.dtype)
        x += self.mix(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))
        return x

    def feed_forward(self, x: Tensor) -> Tensor:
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

    def attend(self, x: Tensor, class_token_only: bool, bias: Tensor | None) -> Tensor:
        """One image at a time, whose tokens stay in the core's own cache."""
        queries = 1 if class_token_only else x.shape[1]
        for row, image in enumerate(x.numpy()):
            self._attend(image, queries, 0 if bias is None else bias[row].numpy())
        return x[:, :queries]

    def _attend(self, image: np.ndarray, queries: int, bias: np.ndarray | float) -> None:
        int8 = self.kernels
        qkv = int8.joined(by_rows(lambda rows: self.qkv(int8.normed(image[rows], *self.norms[0])), len(image)))

        def update(rows: slice) -> None:
            mixed = self.attention(qkv, self.heads, range(queries)[rows], bias)
            int8.add_to(image[rows], self.mix(int8.rounded(mixed)))

        by_rows(update, queries)

    def feed_forward(self, x: Tensor) -> Tensor:
        for image in x.numpy():
            by_rows(partial(self._feed_forward, image), len(image))
        return x

    def _feed_forward(self, image: np.ndarray, rows: slice) -> None:
        int8 = self.kernels
        hidden = int8.activated(self.widen(int8.normed(image[rows], *self.norms[1])), self.activation)
        int8.add_to(image[rows], self.narrow(hidden))


def norm_arguments(
    tensors: dict[str, Tensor], name: str, dtype: torch.dtype
) -> tuple[torch.Size, Tensor, Tensor, float]:
    """Return what `layer_norm` takes after its input."""
    gain, shift, epsilon = (tensors[f"{name}.{part}"] for part in ("weight", "bias", "eps"))
    return gain.shape, gain.to(dtype), shift.to(dtype), epsilon.item()
