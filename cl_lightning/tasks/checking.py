"""Finds the images that cannot be read, before a run's long work."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import TypeVar

import torch
from PIL import UnidentifiedImageError
from PIL.Image import Image
from tqdm import tqdm

from cl_lightning.errors import InputError
from cl_lightning.tasks.ranks import ALONE, Ranks
from cl_lightning.tasks.samples import DECODING_FAULTS, ImageRef

Kept = TypeVar("Kept")
CHUNK = 256
SMALL_PIXELS = 48 * 48


def describe_fault(image: ImageRef, error: BaseException) -> str:
    return f"{image}: {'not an image' if isinstance(error, UnidentifiedImageError) else error}"


def refuse_unreadable(faults: list[str], ranks: Ranks = ALONE) -> None:
    """List all ranks' faults in one error."""
    if faults := sorted(chain(*ranks.gathered(faults))):
        raise InputError("\n  ".join([f"Mend or remove the images that cannot be read ({len(faults)}):", *faults]))


def check_each(
    images: Sequence[ImageRef], ranks: Ranks = ALONE, keep: Callable[[Image], Kept] | None = None
) -> list[Kept | None]:
    """Decode this rank's `images`, and return what `keep` makes of each. Without it, drafts are enough."""
    faults: list[str] = []
    is_small = True  # threads help with large images. With small ones they only queue for the interpreter.

    def check(image: ImageRef) -> Kept | None:
        nonlocal is_small
        try:
            picture = image.open(draft=keep is None)
        except DECODING_FAULTS as error:
            faults.append(describe_fault(image, error))
            return None
        is_small = picture.width * picture.height <= SMALL_PIXELS
        return keep(picture) if keep else None

    kept: list[Kept | None] = []
    bar = tqdm(desc="Checking images", total=len(images), unit=" images", delay=2, leave=False)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool, bar:
        for start in range(0, len(images), CHUNK):
            kept += (map if start and is_small else pool.map)(check, images[start : start + CHUNK])
            bar.update(len(kept) - bar.n)
    refuse_unreadable(faults, ranks)
    return kept
