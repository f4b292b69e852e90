"""From images to a network's inputs, by timm's transforms."""

import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jsonargparse.typing import ClosedUnitInterval, NonNegativeFloat
from PIL.Image import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, Mixup, create_transform
from timm.data.random_erasing import RandomErasing
from torch import Tensor
from torchvision.transforms import Compose

from cl_lightning.data.framing import Framing, whole
from cl_lightning.utils.errors import InputError, blame


@dataclass(frozen=True)
class Augmentation:
    """How images are changed. The defaults are those of Inf-SSM's authors.

    Args:
        least_crop: The least share of its area that a training image is cropped to. With 1, it is cut as in scoring.
        flip: The chance of a mirror image.
        policy: A timm policy, such as RandAugment's, or null.
        erasing: The chance that a patch is replaced by noise.
        mixup: Mixup's α, or 0.
        cutmix: CutMix's α, or 0. With both, each batch gets one of the two.
        label_smoothing: The share of a target that is spread over the classes.
        scoring_crop: The share of its shorter side that a scored image keeps, where `data.framing` is crop.
    """

    least_crop: float = 0.08
    flip: ClosedUnitInterval = 0.5
    policy: str | None = "rand-m9-mstd0.5-inc1"
    erasing: ClosedUnitInterval = 0.25
    mixup: NonNegativeFloat = 0.8
    cutmix: NonNegativeFloat = 1.0
    label_smoothing: ClosedUnitInterval = 0.1
    scoring_crop: float = 0.875

    def __post_init__(self) -> None:
        if not (0 < self.least_crop <= 1 and 0 < self.scoring_crop <= 1):
            raise InputError("The augmentation's least_crop and scoring_crop must be above 0 and at most 1.")


@contextmanager
def _generators_kept() -> Iterator[None]:
    """timm draws from the global generators, which seeding it must not disturb."""
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        yield
    random.setstate(states[0])
    np.random.set_state(states[1])


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def normalised(
    pixels: Tensor, mean: Sequence[float] = IMAGENET_DEFAULT_MEAN, std: Sequence[float] = IMAGENET_DEFAULT_STD
) -> Tensor:
    """Turn 8-bit (images, 3, height, width) into what the network takes."""
    shift, scale = 255 * torch.tensor([mean, std], device=pixels.device)[..., None, None]
    return pixels.contiguous().float().sub_(shift).div_(scale)


@dataclass(eq=False)
class Transform:
    """Makes a batch of images. Each has its own seed, so that no rank or worker changes what becomes of it."""

    size: int
    settings: Augmentation
    framing: Framing = "crop"
    mean: Sequence[float] = IMAGENET_DEFAULT_MEAN
    std: Sequence[float] = IMAGENET_DEFAULT_STD

    def __post_init__(self) -> None:
        size, settings = self.size, self.settings
        self.side = int(size / settings.scoring_crop)
        # For a prefetcher, timm ends in one step from image to tensor. Here that is done for the whole batch.
        shared: dict[str, Any] = {"input_size": size, "interpolation": "bicubic", "use_prefetcher": True}
        self._plain = Compose(create_transform(crop_pct=settings.scoring_crop, **shared).transforms[:-1])
        with blame(f"timm has no policy {settings.policy!r}", AssertionError, ValueError):
            changing: dict[str, Any] = {"hflip": settings.flip, "color_jitter": None, "auto_augment": settings.policy}
            training = create_transform(is_training=True, scale=(settings.least_crop, 1), **changing, **shared)
        crop, *changes, _ = training.transforms
        self._changed = Compose([*([self._squared, crop] if settings.least_crop < 1 else [self.cut]), *changes])
        self._erase = RandomErasing(settings.erasing, mode="pixel", device="cpu")

    def _squared(self, image: Image) -> Image:
        """Random crops are taken of what scoring sees, at up to three times its resolution."""
        side = min(max(image.size), 3 * self.size)
        return image if self.framing == "crop" else whole(image, (side, side))

    def cut(self, image: Image) -> Image:
        if self.framing == "whole":
            return whole(image, (self.size, self.size))
        return image if image.size == (self.side, self.side) == (self.size, self.size) else self._plain(image)

    def stacked(self, images: Sequence[Image | np.ndarray]) -> Tensor:
        pixels = torch.from_numpy(np.array(images, np.uint8).reshape(-1, self.size, self.size, 3))
        return normalised(pixels.permute(0, 3, 1, 2), self.mean, self.std)

    def augmented(self, images: Iterable[Image], seeds: Sequence[int]) -> Tensor:
        with _generators_kept():
            changed = []
            for image, seed in zip(images, seeds, strict=True):
                _seed(seed)
                changed.append(self._changed(image))
            batch = self.stacked(changed)
            if self.settings.erasing:
                for pixels, seed in zip(batch, seeds, strict=True):
                    _seed(seed + 1)
                    self._erase(pixels)
        return batch

    def mix(self, images: Tensor, labels: Tensor, classes: int, seed: int) -> tuple[Tensor, Tensor]:
        """Mix each image with the one as far from the batch's other end, and return them with their smooth targets."""
        mixup, cutmix, count = self.settings.mixup, self.settings.cutmix, len(labels)
        chance, smoothing = 1.0 if mixup or cutmix else 0.0, self.settings.label_smoothing
        rows = torch.arange(count)
        first, second = rows[: (count + 1) // 2], rows[count // 2 :]  # timm wants pairs: an odd middle comes twice
        twice, once = torch.cat([first, second]), torch.cat([rows[: count // 2], second + count % 2])
        with _generators_kept():
            _seed(seed)
            mix = Mixup(mixup, cutmix, prob=chance, label_smoothing=smoothing, num_classes=classes)
            mixed, targets = mix(images[twice], labels[twice])
        return mixed[once], targets[once]
