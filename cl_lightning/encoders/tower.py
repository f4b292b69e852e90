"""Image towers: from 8-bit pixels to features, for inference only."""

from collections.abc import Generator, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from cl_lightning.data.framing import MOST_STRETCH, PADDING, whole
from cl_lightning.data.pipeline import DecodedBatches, Encoded, Network, Resize, Shortcut, in_turn, on_each_core
from cl_lightning.encoders.backends import HALF_TYPES, Backend, exact_backend
from cl_lightning.tasks.samples import Framing, ImageRef
from cl_lightning.utils.errors import InputError

FEATURES = "features"
POOLED = ("mean", "centre")  # the kinds of outputs that a stage of a CNN has
ACCELERATOR_BATCH = 128
MISFITS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)  # of a network's input


class Preprocessing(NamedTuple):
    """What a network's weights were trained on."""

    size: tuple[int, int]  # height and width
    mean: Sequence[float]
    std: Sequence[float]
    crop: Resize  # to that size
    description: dict[str, Any]  # of `crop`, for the metadata of an ONNX export


class Tokens(NamedTuple):
    """The output of a block, or of a CNN's stage."""

    grid: Tensor  # (images, rows, columns, width)
    class_token: Tensor | None = None  # (images, width)

    def read(self, kind: str) -> Tensor:
        if kind == "class":
            assert self.class_token is not None
            return self.class_token.clone()
        if kind == "centre":
            rows, columns = (slice(round(side / 5), side - round(side / 5)) for side in self.grid.shape[1:3])
            return self.grid[:, rows, columns].mean((1, 2), dtype=torch.float32)
        patches = self.grid.flatten(1, 2)
        return patches.mean(1, dtype=torch.float32) if kind == "mean" else patches.clone()


class Tower:
    """Any network from normalised images to features, as it is, under autocast.

    A subclass that defines `intermediates` also has inner outputs.
    """

    depth = 0  # of the blocks or stages whose tokens it can return
    kinds: tuple[str, ...] = ()
    cpu_batch = 4
    fingerprint: str | None = None  # of its weights, where it was built without their library
    draft = 0  # the side to which a large JPEG may be reduced as it is decoded

    def __init__(
        self, network: nn.Module, preprocessing: Preprocessing, backend: Backend, device: torch.device
    ) -> None:
        self.network: Any = network
        self.preprocessing, self.device = preprocessing, device
        self.backend = exact_backend(device) if backend == "int8" else backend  # which the tuned path alone has
        self.framing: Framing = "crop"
        self.find_layers()
        network.to(device)
        statistics = torch.tensor([preprocessing.mean, preprocessing.std], device=device)
        self.mean, self.std = 255 * statistics.view(2, 3, 1, 1)

    def intermediates(self, images: Tensor, indices: list[int] | None) -> tuple[Tensor, list[Tokens]]:
        """Return the features, and the tokens after these blocks, counted from 0, or after all."""
        raise NotImplementedError

    def has_patches(self) -> bool:
        """Whether the network is a ViT, whose grids are small enough to return whole."""
        return False

    def features(self, images: Tensor) -> Tensor:
        return self.network(images)

    @torch.no_grad()
    def find_layers(self) -> None:
        """Run one image on the CPU. Inner outputs are offered only if reading them leaves the features as they are."""
        image = torch.randn(1, 3, *self.preprocessing.size, generator=torch.Generator().manual_seed(0))
        expected = self.features(image)
        if expected.ndim != 2:
            raise ValueError("it does not pool an image's features into one vector")
        with suppress(*MISFITS):
            found, tokens = self.intermediates(image, None)
            if found.shape == expected.shape and found.allclose(expected, rtol=1e-3, atol=1e-4):
                first = () if tokens[0].class_token is None else ("class",)
                self.depth, self.kinds = len(tokens), ((*first, "patches", *POOLED) if self.has_patches() else POOLED)

    @property
    def parts(self) -> list[Tower]:
        return [self]

    @property
    def resize(self) -> Resize:
        return self.preprocessing.crop if self.framing == "crop" else partial(whole, size=self.preprocessing.size[::-1])

    def describe_resize(self) -> dict[str, Any]:
        crop = self.preprocessing.description
        if self.framing == "crop":
            return crop
        stretch = {"resize_mode": "whole", "most_stretch": MOST_STRETCH, "padding": PADDING}
        return {"size": crop["size"], "interpolation": "bicubic"} | stretch

    def run_over(
        self, images: Sequence[ImageRef], network: Network, shortcut: Shortcut | None = None
    ) -> Generator[Encoded]:
        """Yield, in order, what `network` makes of the images: this tower, or something on top of it.

        A CPU tries the `shortcut` first. An accelerator encodes an image about as soon as it could look it up.
        """
        drafts = tuple(part.draft for part in self.parts)
        if self.device.type == "cpu":
            size = min(part.cpu_batch for part in self.parts)
            return on_each_core(network, DecodedBatches(images, size, self.resize, drafts), shortcut)
        return in_turn(network, DecodedBatches(images, ACCELERATOR_BATCH, self.resize, drafts), self.device)

    @torch.inference_mode()
    def __call__(self, pixels: Tensor, outputs: Sequence[str] = (FEATURES,)) -> dict[str, Tensor]:
        """Encode 8-bit `pixels` (images, 3, height, width), and return these outputs in float32.

        `features` is the final embedding, not normalised. After block n, counted from 1, `class_n` is the class
        token, `patches_n` are the patch tokens, `mean_n` is their mean, and `centre_n` leaves a fifth of each side out
        of it.
        """
        found = self.run(pixels, outputs)
        return {name: found[name].float() for name in outputs}

    def widths(self, outputs: Sequence[str]) -> dict[str, int]:
        black = torch.from_numpy(np.array(self.resize(Image.new("RGB", (1, 1))))).permute(2, 0, 1)
        return {name: values.numel() for name, values in self(black[None], outputs).items()}

    def run(self, pixels: Tensor, outputs: Sequence[str]) -> dict[str, Tensor]:
        """Return the `outputs` and the features, in the types in which they are computed. This can be traced."""
        known = {f"{kind}_{n + 1}": (n, kind) for n in range(self.depth) for kind in self.kinds}
        if unknown := [name for name in outputs if name != FEATURES and name not in known]:
            inner = f", or {'_n, '.join(self.kinds)}_n for n up to {self.depth}" if self.depth else ""
            raise InputError(f"This encoder has no output {unknown[0]!r}: ask for {FEATURES}{inner}.")
        wanted = {name: place for name, place in known.items() if name in outputs}
        return self.forward(pixels.to(self.device, non_blocking=True), wanted)

    def forward(self, pixels: Tensor, wanted: dict[str, tuple[int, str]]) -> dict[str, Tensor]:
        """`wanted` gives each inner output's block, counted from 0, and its kind."""
        images, indices = (pixels - self.mean) / self.std, sorted({n for n, _ in wanted.values()})
        with torch.autocast(self.device.type, half) if (half := HALF_TYPES.get(self.backend)) else nullcontext():
            features, tokens = self.intermediates(images, indices) if wanted else (self.features(images), [])
        return {name: tokens[indices.index(n)].read(kind) for name, (n, kind) in wanted.items()} | {FEATURES: features}
