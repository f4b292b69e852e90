"""The tuned path: a plain vision transformer, with its library's result for less work (docs/performance.md)."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import timm.layers
import torch
import torch.nn.functional as F
from open_clip import transformer
from torch import Tensor, nn

from cl_lightning.encoders.dense import dense
from cl_lightning.encoders.tower import FEATURES, Preprocessing, Tokens, Tower
from cl_lightning.tasks.samples import KINDS

QUICK_GELU = 1.702  # QuickGELU(x) = x · sigmoid(1.702 x) = swish(1.702 x) / 1.702
QUICK_GELUS = (transformer.QuickGELU, timm.layers.activations.QuickGELU)
GELUS = (nn.GELU, timm.layers.GELU)
LAYER_NORMS = (nn.LayerNorm, transformer.LayerNorm, timm.layers.LayerNorm)
LAYER_SCALES = (nn.Identity, transformer.LayerScale, timm.layers.LayerScale)
Linear = tuple[Tensor, Tensor | None]  # a weight and a bias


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
            all(type(norm) in LAYER_NORMS and norm.bias is not None for norm in self.norms)
            and all(type(scale) in LAYER_SCALES for scale in self.scales)
            and type(self.activation) in GELUS + QUICK_GELUS
            and getattr(self.activation, "approximate", "none") == "none"
        )


class PlainViT(NamedTuple):
    """A family's ViT in the terms of the tuned path."""

    patches: nn.Conv2d  # whose stride is its size
    prefix: Sequence[Tensor]  # the class token, if there is one, then the registers
    has_class_token: bool
    positions: Tensor  # of all tokens, or of the patches alone
    pre_norm: nn.Module
    blocks: Sequence[PlainBlock]
    pool: Callable[[Tensor], Tensor]  # from the last block's tokens to the features
    pools_class_token: bool  # and reads no other


def _scaled(linear: Linear, factor: Tensor | float | None = None) -> tuple[Tensor, Tensor]:
    """Fold a factor of the outputs into a layer, and give it a bias if it has none."""
    weight, bias = linear
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    if factor is None:
        return weight, bias
    return weight * (factor[:, None] if isinstance(factor, Tensor) else factor), bias * factor


class Block:
    """A transformer block, rearranged for speed."""

    def __init__(self, block: PlainBlock, dtype: torch.dtype, stream: torch.dtype) -> None:
        is_quick = type(block.activation) in QUICK_GELUS
        gains = [getattr(scale, "gamma", None) for scale in block.scales]
        narrow = (block.narrow[0] / QUICK_GELU, block.narrow[1]) if is_quick else block.narrow
        self.heads = block.heads
        self.norms = [(n.normalized_shape, n.weight.to(stream), n.bias.to(stream), n.eps) for n in block.norms]
        self.qkv = dense(*_scaled(block.qkv), dtype)
        self.mix = dense(*_scaled(block.mix, gains[0]), dtype)
        self.widen = dense(
            *_scaled(block.widen, QUICK_GELU if is_quick else None), dtype, "swish" if is_quick else "gelu"
        )
        self.narrow = dense(*_scaled(narrow, gains[1]), dtype)

    def __call__(self, x: Tensor, class_token_only: bool) -> Tensor:
        """Update the residual stream `x` (images, tokens, width) in place, and return it."""
        q, k, v = self.qkv(F.layer_norm(x, *self.norms[0])).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if class_token_only:
            q, x = q[:, :, :1], x[:, :1].contiguous()
        x += self.mix(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        x += self.narrow(self.widen(F.layer_norm(x, *self.norms[1])))
        return x


class TunedViT(Tower):
    """`describe` takes the network apart once it is on its device. Its blocks are not needed afterwards."""

    def __init__(
        self,
        network: nn.Module,
        preprocessing: Preprocessing,
        dtype: torch.dtype,
        device: torch.device,
        describe: Callable[[Any], PlainViT | None],
    ) -> None:
        super().__init__(network, preprocessing, dtype, device)
        vit = describe(network)
        assert vit is not None
        # bfloat16 has too few digits to add a dozen blocks' outputs up. Half precision has enough.
        self.stream = dtype if dtype == torch.float16 else torch.float32
        # Rounding normalised pixels to bfloat16 adds noise that smooth images suffer from, more than from all later
        # rounding together. (pixel − 128) / 64 is exact in every type, so the rest of the normalisation is folded in.
        weight, bias = _scaled((vit.patches.weight / self.std, vit.patches.bias))
        self.embed = dense(64 * weight.flatten(1), (weight * (128 - self.mean)).sum((1, 2, 3)) + bias, dtype)
        self.patch = vit.patches.kernel_size
        self.grid = [side // step for side, step in zip(preprocessing.size, self.patch, strict=True)]
        self.prefix = torch.cat([bias.new_empty(0, len(bias)), *(each.view(-1, len(bias)) for each in vit.prefix)])
        tokens = len(self.prefix) + self.grid[0] * self.grid[1]
        self.positions = F.pad(vit.positions, (0, 0, tokens - len(vit.positions), 0))
        self.blocks = [Block(block, dtype, self.stream) for block in vit.blocks]
        self.pre_norm, self.pool, self.pools_class_token = vit.pre_norm, vit.pool, vit.pools_class_token
        self.depth, self.kinds = len(self.blocks), KINDS if vit.has_class_token else KINDS[1:]
        # More tokens at once leave the cache and cost page faults. Fewer do not pay for reading the weights.
        self.cpu_batch = max(1, (800 if dtype == torch.bfloat16 else 300) // tokens)

    def find_layers(self) -> None:
        """They are known from the network's description."""

    def forward(self, pixels: Tensor, wanted: dict[str, tuple[int, str]]) -> dict[str, Tensor]:
        (height, width), last = self.patch, self.depth - 1
        patches = pixels.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5)
        x = self.embed(patches.flatten(3).flatten(1, 2).to(self.stream).sub_(128).div_(64))
        x = torch.cat([self.prefix.expand(x.shape[0], -1, -1), x], dim=1) if len(self.prefix) else x.float()
        x = self.pre_norm(x.add_(self.positions)).to(self.stream)
        ends_early = self.pools_class_token and all(kind == "class" for n, kind in wanted.values() if n == last)
        found: dict[str, Tensor] = {}
        for index, block in enumerate(self.blocks):
            x = block(x, class_token_only=ends_early and index == last)
            found |= {name: self._read(kind, x) for name, (n, kind) in wanted.items() if n == index}
        return found | {FEATURES: self.pool(x.float())}

    def _read(self, kind: str, x: Tensor) -> Tensor:
        if kind == "class":
            return x[:, 0].clone()
        return Tokens(x[:, len(self.prefix) :].unflatten(1, self.grid)).read(kind)
