"""The tuned path: a plain vision transformer, with its library's result for less work (docs/performance.md).

It is built from tensors alone, and imports no library of models.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cl_lightning.encoders.backends import Backend, dense, exact_backend
from cl_lightning.encoders.blocks import Block, Int8Block, norm_arguments
from cl_lightning.encoders.merging import Merged, merging_blocks
from cl_lightning.encoders.tower import FEATURES, Preprocessing, Tokens, Tower
from cl_lightning.tasks.samples import KINDS

# In a batch on one core. More leave the cache and cost page faults, and fewer do not pay for reading the weights.
CPU_TOKENS = {"bfloat16": 800, "int8": 1}


class Packed(NamedTuple):
    """A ViT's tensors in the form of one back end. Those of block n start with `n.`."""

    tensors: dict[str, Tensor]
    backend: Backend
    patch: tuple[int, int]
    heads: list[int]  # of each block
    activations: list[str]
    has_class_token: bool


class TunedViT(Tower):
    """Without a `pool`, the features are the class token after `norm`, and after `projection` if there is one."""

    packed: Packed | None = None  # what it was built from, where that is all and the cache does not have it yet
    merge_from: int | None = None  # the first block that merges tokens, counted from 1

    def __init__(
        self,
        packed: Packed,
        preprocessing: Preprocessing,
        device: torch.device,
        pool: Callable[[Tensor], Tensor] | None = None,
        network: nn.Module | None = None,  # whose layers `pool` runs
    ) -> None:
        super().__init__(network or nn.Identity(), preprocessing, packed.backend, device)
        self.backend, self.patch, self.pool = packed.backend, packed.patch, pool
        tensors = {name: x if name.endswith("eps") else x.to(device) for name, x in packed.tensors.items()}
        # bfloat16 has too few digits to add a dozen blocks' outputs up. Half precision has enough.
        self.stream = torch.float16 if self.backend == "float16" else torch.float32
        # Rounding normalised pixels to bfloat16 adds noise that smooth images suffer from, more than from all later
        # rounding together. (pixel − 128) / 64 is exact in every type, so the rest of the normalisation is folded in.
        weight, is_int8 = tensors["patches.weight"] / self.std, self.backend == "int8"
        bias = (weight * (128 - self.mean)).sum((1, 2, 3)) + tensors["patches.bias"]
        self.embed = dense(64 * weight.flatten(1), bias, exact_backend(device) if is_int8 else self.backend)
        self.grid = [side // step for side, step in zip(preprocessing.size, self.patch, strict=True)]
        self.prefix, self.projection = tensors["prefix"], tensors.get("projection")
        tokens = len(self.prefix) + self.grid[0] * self.grid[1]
        self.positions = F.pad(tensors["positions"], (0, 0, tokens - len(tensors["positions"]), 0))
        self.norms = {
            name: norm_arguments(tensors, name, torch.float32)
            for name in ("pre_norm", "norm")
            if f"{name}.eps" in tensors
        }
        self.blocks: list[Block | Int8Block] = []
        for index, (heads, activation) in enumerate(zip(packed.heads, packed.activations, strict=True)):
            own = {name.partition(".")[2]: x for name, x in tensors.items() if name.startswith(f"{index}.")}
            self.blocks.append((Int8Block if is_int8 else Block)(own, heads, activation, self.backend))
        self.depth, self.kinds = len(self.blocks), KINDS if packed.has_class_token else KINDS[1:]
        self.cpu_batch = max(1, CPU_TOKENS.get(self.backend, 300) // tokens)

    def find_layers(self) -> None:
        """They are known from the network's description."""

    def forward(self, pixels: Tensor, wanted: dict[str, tuple[int, str]]) -> dict[str, Tensor]:
        (height, width), last = self.patch, self.depth - 1
        patches = pixels.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5)
        x = self.embed(patches.flatten(3).flatten(1, 2).to(self.stream).sub_(128).div_(64))
        x = torch.cat([self.prefix.expand(x.shape[0], -1, -1), x], dim=1) if len(self.prefix) else x.float()
        x = self._normed(x.add_(self.positions), "pre_norm").to(self.stream)
        ends_early = not self.pool and all(kind == "class" for n, kind in wanted.values() if n == last)
        found: dict[str, Tensor] = {}
        merged, merging = Merged(len(self.prefix)), merging_blocks(self.merge_from, self.depth)
        for index, block in enumerate(self.blocks):
            x = block.attend(x, ends_early and index == last, merged.bias)
            if index in merging:
                x, merged = merged.halved(x)
            x = block.feed_forward(x)
            found |= {name: self._read(kind, x, merged) for name, (n, kind) in wanted.items() if n == index}
        features = self.pool(merged.restored(x).float()) if self.pool else self._normed(x[:, 0].float(), "norm")
        return found | {FEATURES: features if self.projection is None else features @ self.projection}

    def _normed(self, x: Tensor, name: str) -> Tensor:
        return F.layer_norm(x, *self.norms[name]) if name in self.norms else x

    def _read(self, kind: str, x: Tensor, merged: Merged) -> Tensor:
        if kind == "class":
            return x[:, 0].clone()
        return Tokens(merged.restored(x)[:, len(self.prefix) :].unflatten(1, self.grid)).read(kind)
