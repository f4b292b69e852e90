"""Image towers: from 8-bit pixels to features, for inference only."""

import re
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from open_clip.transformer import QuickGELU, ResidualAttentionBlock, VisionTransformer
from torch import Tensor, nn

from cl_lightning.errors import InputError

FEATURES = "features"
QUICK_GELU = 1.702  # QuickGELU(x) = x · sigmoid(1.702 x) = swish(1.702 x) / 1.702


def fastest_dtype(device: torch.device) -> torch.dtype:
    """Half precision on CUDA, bfloat16 on a CPU with instructions for it, and float32 elsewhere."""
    if device.type == "cuda":
        return torch.float16
    return torch.bfloat16 if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else torch.float32


class Dense:
    """A linear layer with its activation. In bfloat16 on the CPU, its weight is packed once and the two are fused."""

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype, activation: str = "none") -> None:
        self.weight, self.bias, self.activation = weight.to(dtype), bias.to(dtype), activation
        if weight.is_cpu and dtype == torch.bfloat16 and fastest_dtype(weight.device) == dtype:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, 2048)

    def __call__(self, x: Tensor) -> Tensor:
        x = x.to(self.bias.dtype)
        if self.weight.is_mkldnn:
            algorithm = "none" if self.activation == "gelu" else ""
            return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, self.activation, [], algorithm)
        y = F.linear(x, self.weight, self.bias)
        if self.activation == "swish":
            return F.silu(y, inplace=True)
        return F.gelu(y) if self.activation == "gelu" else y


class Block:
    """One of open_clip's transformer blocks, rearranged for speed."""

    def __init__(self, block: ResidualAttentionBlock, dtype: torch.dtype, stream: torch.dtype) -> None:
        attention, mlp = block.attn, block.mlp
        scale, activation = (QUICK_GELU, "swish") if isinstance(mlp.gelu, QuickGELU) else (1.0, "gelu")
        self.heads = attention.num_heads
        self.norms = [
            (norm.normalized_shape, norm.weight.to(stream), norm.bias.to(stream), norm.eps)
            for norm in (block.ln_1, block.ln_2)
        ]
        self.qkv = Dense(attention.in_proj_weight, attention.in_proj_bias, dtype)
        self.mix = Dense(attention.out_proj.weight, attention.out_proj.bias, dtype)
        self.widen = Dense(mlp.c_fc.weight * scale, mlp.c_fc.bias * scale, dtype, activation)
        self.narrow = Dense(mlp.c_proj.weight / scale, mlp.c_proj.bias, dtype)

    def __call__(self, x: Tensor, class_token_only: bool) -> Tensor:
        """Update the residual stream `x` (images, tokens, width) in place, and return it."""
        q, k, v = self.qkv(F.layer_norm(x, *self.norms[0])).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if class_token_only:
            q, x = q[:, :, :1], x[:, :1].contiguous()
        x += self.mix(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        x += self.narrow(self.widen(F.layer_norm(x, *self.norms[1])))
        return x


class Tower:
    """Any open_clip image tower as it is, under autocast."""

    depth = 0  # of the blocks whose tokens it can return

    def __init__(self, visual: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
        self.visual, self.dtype, self.device = visual.to(device), dtype, device
        self.preprocessing: dict = visual.preprocess_cfg  # type: ignore[assignment]
        statistics = torch.tensor([self.preprocessing["mean"], self.preprocessing["std"]], device=device)
        self.mean, self.std = 255 * statistics.view(2, 3, 1, 1)

    @torch.inference_mode()
    def __call__(self, pixels: Tensor, outputs: Sequence[str] = (FEATURES,)) -> dict[str, Tensor]:
        """Encode 8-bit `pixels` (images, 3, height, width), and return these outputs in float32.

        `features` is the final embedding, not normalised. After block n, counted from 1, `class_n` is the class
        token, `patches_n` are the patch tokens and `mean_n` is their mean.
        """
        for name in outputs:
            match = re.fullmatch(r"(?:class|mean|patches)_([1-9]\d*)", name)
            if name != FEATURES and not (match and int(match[1]) <= self.depth):
                blocks = f", or class_n, mean_n or patches_n for n up to {self.depth}" if self.depth else ""
                raise InputError(f"This encoder has no output {name!r}: ask for {FEATURES}{blocks}.")
        found = self.run(pixels.to(self.device, non_blocking=True), outputs)
        return {name: found[name].float() for name in outputs}

    def run(self, pixels: Tensor, outputs: Sequence[str]) -> dict[str, Tensor]:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            found = self.visual((pixels - self.mean) / self.std)
        return {FEATURES: found[0] if isinstance(found, tuple) else found}


class TunedViT(Tower):
    """CLIP's plain vision transformer, with the same result as open_clip's for less work (docs/performance.md)."""

    def __init__(self, visual: VisionTransformer, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(visual, dtype, device)
        # bfloat16 has too few digits to add a dozen blocks' outputs up. Half precision has enough.
        self.stream = torch.float32 if dtype == torch.bfloat16 else dtype
        self.vit = visual
        # Rounding normalised pixels to bfloat16 adds noise that smooth images suffer from, more than from all later
        # rounding together. (pixel − 128) / 64 is exact in every type, so the rest of the normalisation is folded in.
        weight = visual.conv1.weight / self.std
        self.embed = Dense(64 * weight.flatten(1), (weight * (128 - self.mean)).sum((1, 2, 3)), dtype)
        self.blocks = [Block(block, dtype, self.stream) for block in visual.transformer.resblocks]
        self.depth = len(self.blocks)
        del visual.transformer  # its float32 weights would only take memory

    @staticmethod
    def fits(visual: nn.Module) -> bool:
        if type(visual) is not VisionTransformer or visual.attn_pool is not None or visual.pool_type == "none":
            return False
        block = visual.transformer.resblocks[0]
        return (
            type(block) is ResidualAttentionBlock
            and isinstance(block.ls_1, nn.Identity)
            and getattr(block.mlp.gelu, "approximate", "none") == "none"
        )

    def run(self, pixels: Tensor, outputs: Sequence[str]) -> dict[str, Tensor]:
        vit, (height, width) = self.vit, self.vit.patch_size
        patches = pixels.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5)
        x = self.embed(patches.flatten(3).flatten(1, 2).to(self.dtype).sub_(128).div_(64))
        x = torch.cat([vit.class_embedding.expand(len(x), 1, -1), x], dim=1)
        x = vit.ln_pre(x.add_(vit.positional_embedding)).to(self.stream)
        needs_patches = vit.pool_type != "tok" or {f"mean_{self.depth}", f"patches_{self.depth}"} & set(outputs)
        found = {}
        for n, block in enumerate(self.blocks, start=1):
            x = block(x, class_token_only=n == self.depth and not needs_patches)
            for name, tokens in ((f"class_{n}", x[:, 0]), (f"patches_{n}", x[:, 1:])):
                if name in outputs:
                    found[name] = tokens.clone()
            if f"mean_{n}" in outputs:
                found[f"mean_{n}"] = x[:, 1:].mean(1, dtype=torch.float32)
        return found | {FEATURES: vit._pool(x.float())[0] @ vit.proj}


def build_tower(visual: nn.Module, dtype: torch.dtype, device: torch.device) -> Tower:
    """Take an open_clip image tower over. It cannot be used afterwards."""
    return (TunedViT if TunedViT.fits(visual) else Tower)(visual, dtype, device)
