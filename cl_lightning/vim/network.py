"""Vision Mamba (Zhu et al., arXiv 2401.09417), with the class token in the middle and the official parameter names."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from timm.layers import PatchEmbed
from torch import Tensor, nn

from cl_lightning.kernels.matmul import linear
from cl_lightning.vim.scan import causal_conv, selective_scan
from cl_lightning.vim.systems import System

DIRECTIONS = ("", "_b")  # the suffixes of the forward and the backward scan's parameters
EPSILON = 1e-5


class Output(NamedTuple):
    features: Tensor
    logits: Tensor
    systems: list[System]  # forward, then backward, block by block


class Mixer(nn.Module):
    """Scans the tokens both ways, and gates the mean of the two."""

    def __init__(self, width: int, states: int, depth: int) -> None:
        super().__init__()
        inner, rank = 2 * width, math.ceil(width / 16)
        self.sizes = [rank, states, states]
        self.in_proj = nn.Linear(width, 2 * inner, bias=False)
        for way in DIRECTIONS:
            dt_proj = nn.Linear(rank, inner)
            steps = torch.empty(inner).uniform_(math.log(0.001), math.log(0.1)).exp()
            dt_proj.bias = nn.Parameter(steps.expm1().log())
            self.add_module(f"conv1d{way}", nn.Conv1d(inner, inner, 4, groups=inner))
            self.add_module(f"x_proj{way}", nn.Linear(inner, sum(self.sizes), bias=False))
            self.add_module(f"dt_proj{way}", dt_proj)
            self.register_parameter(f"A{way}_log", nn.Parameter(torch.arange(1.0, states + 1).log().repeat(inner, 1)))
            self.register_parameter(f"D{way}", nn.Parameter(torch.ones(inner)))
        self.out_proj = nn.Linear(inner, width, bias=False)
        self.out_proj.weight.data /= math.sqrt(depth)

    def _scan(self, x: Tensor, way: str) -> tuple[Tensor, System]:
        names = (f"conv1d{way}", f"x_proj{way}", f"dt_proj{way}", f"A{way}_log", f"D{way}")
        conv, x_proj, dt_proj, log_A, D = (getattr(self, name) for name in names)
        u = causal_conv(x, conv.weight[:, 0], conv.bias, reverse=bool(way))
        dt, B, C = linear(u, x_proj.weight).split(self.sizes, dim=-1)
        delta, A = linear(dt, dt_proj.weight), -log_A.exp()
        y = selective_scan(u, delta, A, B, C, D, reverse=bool(way), softplus=True, bias=dt_proj.bias)
        return y, System(delta, A, B, C)

    def forward(self, tokens: Tensor) -> tuple[Tensor, list[System]]:
        x, z = (linear(tokens, half) for half in self.in_proj.weight.chunk(2))  # each contiguous
        (ahead, first), (back, second) = (self._scan(x, way) for way in DIRECTIONS)
        return linear((ahead + back) * F.silu(z), self.out_proj.weight) / 2, [first, second]


class Vim(nn.Module):
    """Vim-small by default, and Vim-tiny with a width of 192.

    >>> Vim(classes=3, width=16, depth=2, patch_size=4, image_size=8)(torch.zeros(5, 3, 8, 8)).logits.shape
    torch.Size([5, 3])
    """

    head: nn.Module

    def __init__(
        self,
        classes: int = 1000,
        width: int = 384,
        depth: int = 24,
        patch_size: int = 16,
        image_size: int = 224,
        states: int = 16,
    ) -> None:
        super().__init__()
        self.patch_embed = PatchEmbed(image_size, patch_size, embed_dim=width)
        self.cls_token = nn.Parameter(torch.empty(1, 1, width))
        self.pos_embed = nn.Parameter(torch.empty(1, (image_size // patch_size) ** 2 + 1, width))
        self.layers = nn.ModuleList(
            nn.ModuleDict({"mixer": Mixer(width, states, depth), "norm": nn.RMSNorm(width, EPSILON)})
            for _ in range(depth)
        )
        self.norm_f = nn.RMSNorm(width, EPSILON)
        self.head = head = nn.Linear(width, classes)
        for weight in (self.cls_token, self.pos_embed, head.weight):
            nn.init.trunc_normal_(weight, std=0.02)
        nn.init.zeros_(head.bias)

    def no_weight_decay(self) -> set[str]:
        return {"pos_embed", "cls_token"}

    def forward(self, images: Tensor, keep_systems: bool = True) -> Output:
        """Without a gradient, the systems would take most of the memory."""
        patches = self.patch_embed(images).float()
        systems: list[System] = []
        residual = with_middle(patches, self.cls_token.expand(len(images), -1, -1)) + self.pos_embed
        for layer in self.layers:
            mixed, its_systems = layer.mixer(layer.norm(residual))  # type: ignore[operator]
            residual = residual + mixed
            systems += its_systems if keep_systems else []
        features = self.norm_f(residual[:, patches.shape[1] // 2])
        return Output(features, self.head(features), systems)


def with_middle(patches: Tensor, token: Tensor) -> Tensor:
    """Put a token in the middle of (batch, patches, width)."""
    before, after = patches.tensor_split([patches.shape[1] // 2], dim=1)
    return torch.cat([before, token, after], dim=1)
