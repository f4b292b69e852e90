"""Finds the images that cannot be read, before a run's long work."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

import torch
from PIL import UnidentifiedImageError
from PIL.Image import Image
from tqdm import tqdm

from cl_lightning.tasks.distributed import ALONE, Ranks
from cl_lightning.tasks.samples import DECODING_FAULTS, ImageRef
from cl_lightning.utils.errors import InputError

CHUNK = 256
DRAFT_SIDE = 64
SMALL_PIXELS = 48 * 48


class Fault(str):
    """Which image cannot be read, and why."""


def describe_fault(image: ImageRef, error: BaseException) -> str:
    return f"{image}: {'not an image' if isinstance(error, UnidentifiedImageError) else error}"


def refuse_unreadable(
    faults: list[str], ranks: Ranks = ALONE, way_out: str = ", or pass --data.skip_unreadable true"
) -> None:
    """List all ranks' faults in one error."""
    if faults := sorted(chain(*ranks.all_gather_object(faults))):
        raise InputError(
            "\n  ".join([f"Mend or remove the images that cannot be read{way_out} ({len(faults)}):", *faults])
        )


def decode_each[Kept](images: Sequence[ImageRef], keep: Callable[[Image], Kept], draft: bool) -> Iterator[Kept | Fault]:
    """Yield what `keep` makes of each image, or why it cannot be read."""
    is_small = True  # threads help with large images. With small ones they only queue for the interpreter.

    def decode(image: ImageRef) -> Kept | Fault:
        nonlocal is_small
        try:
            picture = image.open(DRAFT_SIDE if draft else 0)
        except DECODING_FAULTS as error:
            return Fault(describe_fault(image, error))
        is_small = picture.width * picture.height <= SMALL_PIXELS
        return keep(picture)

    bar = tqdm(desc="Checking images", total=len(images), unit=" images", delay=2, leave=False)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool, bar:
        for start in range(0, len(images), CHUNK):
            chunk = images[start : start + CHUNK]
            yield from (map if start and is_small else pool.map)(decode, chunk)
            bar.update(len(chunk))


def check_each[Kept](
    images: Sequence[ImageRef], ranks: Ranks, keep: Callable[[Image], Kept] | None = None
) -> list[Any]:
    """Decode this rank's `images`, and return what `keep` makes of each. Without it, drafts are enough."""
    kept = list(decode_each(images, keep or (lambda picture: None), draft=keep is None))
    refuse_unreadable([each for each in kept if isinstance(each, Fault)], ranks)
    return kept
