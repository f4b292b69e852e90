"""Image towers: from 8-bit pixels to features, for inference only."""

import re
from collections.abc import Callable, Generator, Sequence
from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from open_clip.transform import PreprocessCfg, image_transform_v2
from open_clip.transformer import QuickGELU, ResidualAttentionBlock, VisionTransformer
from open_clip.utils import to_2tuple
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import Compose
from torchvision.transforms.functional import pil_to_tensor

from cl_lightning.data.framing import Framing, whole
from cl_lightning.data.pipeline import DecodedBatches, Encoded, Network, in_turn, on_each_core
from cl_lightning.tasks.samples import ImageRef
from cl_lightning.utils.errors import InputError

FEATURES = "features"
QUICK_GELU = 1.702  # QuickGELU(x) = x · sigmoid(1.702 x) = swish(1.702 x) / 1.702
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "gelu": F.gelu,
    "swish": lambda x: F.silu(x, inplace=True),
}
KINDS = ("class", "patches", "mean", "centre")  # of outputs after a block
ACCELERATOR_BATCH = 128
HALF_TYPES = (torch.float16, torch.bfloat16)


def fastest_dtype(device: torch.device) -> torch.dtype:
    """The type in which this device multiplies matrices soonest, and accurately enough (docs/encoder.md)."""
    if device.type != "cpu":
        return torch.float16 if device.type == "cuda" else torch.float32
    if torch.cpu._is_avx512_bf16_supported():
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
        packed, algorithm = torch.ops.mkldnn._reorder_linear_weight(weight, 2048), "none" * (activation == "gelu")
        return lambda x: torch.ops.mkldnn._linear_pointwise(x.to(dtype), packed, bias, activation, [], algorithm)
    return lambda x: activate(F.linear(x.to(dtype), weight, bias))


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
        self.qkv = dense(attention.in_proj_weight, attention.in_proj_bias, dtype)
        self.mix = dense(attention.out_proj.weight, attention.out_proj.bias, dtype)
        self.widen = dense(mlp.c_fc.weight * scale, mlp.c_fc.bias * scale, dtype, activation)
        self.narrow = dense(mlp.c_proj.weight / scale, mlp.c_proj.bias, dtype)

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
    cpu_batch = 4

    def __init__(self, visual: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
        self.visual, self.dtype, self.device = visual.to(device), dtype, device
        self.preprocessing: dict = visual.preprocess_cfg  # type: ignore[assignment]
        statistics = torch.tensor([self.preprocessing["mean"], self.preprocessing["std"]], device=device)
        self.mean, self.std = 255 * statistics.view(2, 3, 1, 1)
        self._crop = Compose(image_transform_v2(PreprocessCfg(**self.preprocessing), is_train=False).transforms[:-2])
        self.framing: Framing = "crop"

    @property
    def resize(self) -> Callable[[Image.Image], Image.Image]:
        return (
            self._crop if self.framing == "crop" else partial(whole, size=to_2tuple(self.preprocessing["size"])[::-1])
        )

    def run_over(self, images: Sequence[ImageRef], network: Network) -> Generator[Encoded, None, None]:
        """Yield, in order, what `network` makes of the images: this tower, or something on top of it."""
        if self.device.type == "cpu":
            return on_each_core(network, DecodedBatches(images, self.cpu_batch, self.resize))
        return in_turn(network, DecodedBatches(images, ACCELERATOR_BATCH, self.resize), self.device)

    @torch.inference_mode()
    def __call__(self, pixels: Tensor, outputs: Sequence[str] = (FEATURES,)) -> dict[str, Tensor]:
        """Encode 8-bit `pixels` (images, 3, height, width), and return these outputs in float32.

        `features` is the final embedding, not normalised. After block n, counted from 1, `class_n` is the class
        token, `patches_n` are the patch tokens, `mean_n` is their mean, and `centre_n` leaves a fifth of each side out
        of it.
        """
        for name in outputs:
            match = re.fullmatch(rf"(?:{'|'.join(KINDS)})_([1-9]\d*)", name)
            if name != FEATURES and not (match and int(match[1]) <= self.depth):
                blocks = f", or {'_n, '.join(KINDS)}_n for n up to {self.depth}" if self.depth else ""
                raise InputError(f"This encoder has no output {name!r}: ask for {FEATURES}{blocks}.")
        found = self.run(pixels.to(self.device, non_blocking=True), outputs)
        return {name: found[name].float() for name in outputs}

    def widths(self, outputs: Sequence[str]) -> dict[str, int]:
        black = pil_to_tensor(self.resize(Image.new("RGB", (1, 1))))
        return {name: values.numel() for name, values in self(black[None], outputs).items()}

    def run(self, pixels: Tensor, outputs: Sequence[str]) -> dict[str, Tensor]:
        with torch.autocast(self.device.type, self.dtype) if self.dtype in HALF_TYPES else nullcontext():
            found = self.visual((pixels - self.mean) / self.std)
        return {FEATURES: found[0] if isinstance(found, tuple) else found}


class TunedViT(Tower):
    """CLIP's plain vision transformer, with the same result as open_clip's for less work (docs/performance.md)."""

    def __init__(self, visual: VisionTransformer, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(visual, dtype, device)
        # bfloat16 has too few digits to add a dozen blocks' outputs up. Half precision has enough.
        self.stream = dtype if dtype == torch.float16 else torch.float32
        self.vit = visual
        # Rounding normalised pixels to bfloat16 adds noise that smooth images suffer from, more than from all later
        # rounding together. (pixel − 128) / 64 is exact in every type, so the rest of the normalisation is folded in.
        weight = visual.conv1.weight / self.std
        self.embed = dense(64 * weight.flatten(1), (weight * (128 - self.mean)).sum((1, 2, 3)), dtype)
        self.blocks = [Block(block, dtype, self.stream) for block in visual.transformer.resblocks]
        self.depth = len(self.blocks)
        # More tokens at once leave the cache and cost page faults. Fewer do not pay for reading the weights.
        self.cpu_batch = max(1, (800 if dtype == torch.bfloat16 else 300) // len(visual.positional_embedding))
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
        x = self.embed(patches.flatten(3).flatten(1, 2).to(self.stream).sub_(128).div_(64))
        x = torch.cat([vit.class_embedding.expand(x.shape[0], 1, -1), x], dim=1)
        x = vit.ln_pre(x.add_(vit.positional_embedding)).to(self.stream)
        needs_patches = vit.pool_type != "tok" or any(f"{kind}_{self.depth}" in outputs for kind in KINDS[1:])
        found: dict[str, Tensor] = {}
        for n, block in enumerate(self.blocks, start=1):
            x = block(x, class_token_only=n == self.depth and not needs_patches)
            found |= {name: self._read(kind, x) for kind in KINDS if (name := f"{kind}_{n}") in outputs}
        return found | {FEATURES: vit._pool(x.float())[0] @ vit.proj}

    def _read(self, kind: str, x: Tensor) -> Tensor:
        if kind == "centre":
            (top, bottom), (left, right) = ((round(side / 5), side - round(side / 5)) for side in self.vit.grid_size)
            grid = x[:, 1:].unflatten(1, self.vit.grid_size)
            return grid[:, top:bottom, left:right].mean((1, 2), dtype=torch.float32)
        if kind == "mean":
            return x[:, 1:].mean(1, dtype=torch.float32)
        return (x[:, 0] if kind == "class" else x[:, 1:]).clone()


def build_tower(visual: nn.Module, dtype: torch.dtype, device: torch.device) -> Tower:
    """Take an open_clip image tower over. It cannot be used afterwards."""
    return (TunedViT if TunedViT.fits(visual) else Tower)(visual, dtype, device)
