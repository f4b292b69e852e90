"""Takes a library's plain vision transformer apart, for the tuned path."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import timm.layers
import torch
from open_clip import transformer
from torch import Tensor, nn

from cl_lightning.encoders.backends import Backend, exact_backend
from cl_lightning.encoders.blocks import Block, Int8Block
from cl_lightning.encoders.tower import Preprocessing
from cl_lightning.encoders.vit import Packed, TunedViT

LEAST_INT8_WIDTH = 128  # below which its rows would be mostly padding
QUICK_GELUS = (transformer.QuickGELU, timm.layers.activations.QuickGELU)
GELUS = (nn.GELU, timm.layers.GELU)
LAYER_NORMS = (nn.LayerNorm, transformer.LayerNorm, timm.layers.LayerNorm)
LAYER_SCALES = (nn.Identity, transformer.LayerScale, timm.layers.LayerScale)
Linear = tuple[Tensor, Tensor | None]  # a weight and a bias


def is_layer_norm(norm: Any) -> bool:
    return type(norm) in LAYER_NORMS and norm.bias is not None


class PlainBlock(NamedTuple):
    """The layers of x += scale₁ · mix(attention(qkv(norm₁(x)))), then x += scale₂ · narrow(act(widen(norm₂(x))))."""

    norms: tuple[Any, Any]
    scales: tuple[Any, Any]
    heads: int
    qkv: Linear
    mix: Linear
    widen: Linear
    activation: nn.Module
    narrow: Linear

    def is_supported(self) -> bool:
        return (
            all(map(is_layer_norm, self.norms))
            and all(type(scale) in LAYER_SCALES for scale in self.scales)
            and type(self.activation) in GELUS + QUICK_GELUS
            and getattr(self.activation, "approximate", "none") == "none"
        )

    @property
    def activation_name(self) -> str:
        return "quick_gelu" if type(self.activation) in QUICK_GELUS else "gelu"

    def suits_int8(self) -> bool:
        """Its kernels take whole vectors of 16 channels."""
        width, hidden = len(self.mix[0]), len(self.widen[0])
        return (
            width >= LEAST_INT8_WIDTH
            and len(self.qkv[0]) == 3 * width
            and width % (16 * self.heads) == hidden % 16 == 0
        )

    def tensors(self) -> dict[str, Tensor]:
        """Return them by name, with LayerScale folded in."""
        first, second = (getattr(scale, "gamma", None) for scale in self.scales)
        linears = _linear("qkv", self.qkv) | _linear("mix", self.mix, first) | _linear("widen", self.widen)
        return (
            linears
            | _linear("narrow", self.narrow, second)
            | _norm("norm1", self.norms[0])
            | _norm("norm2", self.norms[1])
        )


class PlainViT(NamedTuple):
    """A family's ViT in the terms of the tuned path."""

    patches: nn.Conv2d  # whose stride is its size
    prefix: Sequence[Tensor]  # the class token, if there is one, then the registers
    has_class_token: bool
    positions: Tensor  # of all tokens, or of the patches alone
    pre_norm: nn.Module  # a layer norm, or the identity
    blocks: Sequence[PlainBlock]
    # The features are the class token after this layer norm, or what this function makes of the last block's tokens.
    pool: Callable[[Tensor], Tensor]
    projection: Tensor | None = None  # of those

    def is_supported(self) -> bool:
        is_plain = type(self.pre_norm) is nn.Identity or is_layer_norm(self.pre_norm)
        return is_plain and all(block.is_supported() for block in self.blocks)


def _linear(name: str, linear: Linear, factor: Tensor | None = None) -> dict[str, Tensor]:
    """Fold a factor of the outputs into a layer, and give it a bias if it has none."""
    weight, bias = linear
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    weight, bias = (weight, bias) if factor is None else (weight * factor[:, None], bias * factor)
    return {f"{name}.weight": weight.detach(), f"{name}.bias": bias.detach()}


def _norm(name: str, norm: Any) -> dict[str, Tensor]:
    if not is_layer_norm(norm):
        return {}
    return _linear(name, (norm.weight, norm.bias)) | {f"{name}.eps": torch.tensor(norm.eps, dtype=torch.float64)}


def tuned(
    vit: PlainViT, network: nn.Module, preprocessing: Preprocessing, backend: Backend, device: torch.device
) -> TunedViT:
    """Pack the ViT for a back end. `network` has the layers that its `pool` runs, and needs no blocks."""
    if backend == "int8" and not all(block.suits_int8() for block in vit.blocks):
        backend = exact_backend(device)
    width = vit.patches.out_channels
    tensors = _linear("patches", (vit.patches.weight, vit.patches.bias)) | _norm("pre_norm", vit.pre_norm)
    tensors |= {"prefix": torch.cat([torch.empty(0, width), *(each.view(-1, width) for each in vit.prefix)])}
    tensors |= {"positions": vit.positions} | _norm("norm", vit.pool)
    tensors |= {} if vit.projection is None else {"projection": vit.projection}
    for index, block in enumerate(vit.blocks):
        own = (Int8Block if backend == "int8" else Block).packed(block.tensors(), block.activation_name, backend)
        tensors |= {f"{index}.{name}": tensor for name, tensor in own.items()}
    heads, activations = [block.heads for block in vit.blocks], [block.activation_name for block in vit.blocks]
    packed = Packed(
        tensors,
        backend,
        (vit.patches.kernel_size[0], vit.patches.kernel_size[1]),
        heads,
        activations,
        vit.has_class_token,
    )
    if not is_layer_norm(vit.pool):
        return TunedViT(packed, preprocessing, device, vit.pool, network)
    (tower := TunedViT(packed, preprocessing, device)).packed = packed
    return tower
