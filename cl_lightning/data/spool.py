"""Copies Parquet images into one temporary file, from which they can be read in any order.

A Parquet file gives out whole row groups only, so a shuffled epoch would read a group for nearly every image.
"""

import os
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL.Image import Image

from cl_lightning.data.images import decode
from cl_lightning.data.sources.parquet import ParquetImage
from cl_lightning.data.workers import can_fork
from cl_lightning.tasks.samples import DECODING_FAULTS
from cl_lightning.utils.errors import blame


class Spool:
    """An empty file at `path`, which lasts as long as this object does in the process that made it."""

    def __init__(self) -> None:
        descriptor, name = tempfile.mkstemp(prefix="cl-lightning-")
        self.path = Path(name)
        if can_fork():  # workers inherit the descriptor, so the file needs no name, and a kill leaves nothing behind
            self.path.unlink()
            self.path = Path(f"/proc/self/fd/{descriptor}")
            weakref.finalize(self, os.close, descriptor)
        else:
            os.close(descriptor)
            weakref.finalize(self, self.path.unlink, missing_ok=True)


@dataclass(frozen=True, slots=True)
class SpooledImage:
    original: ParquetImage
    spool: Spool
    start: int
    size: int

    def __str__(self) -> str:
        return str(self.original)

    def content(self) -> bytes:
        with self.spool.path.open("rb") as file:
            file.seek(self.start)
            return file.read(self.size)

    def open(self, draft: int = 0) -> Image:
        return decode(self.content(), draft)


def spooled[Other](images: Sequence[Other]) -> list[Other | SpooledImage]:
    """Replace the Parquet images among these. Each row group is read once, whatever their order."""
    found: list[Other | SpooledImage] = list(images)
    if not (rows := {row: image for row, image in enumerate(images) if isinstance(image, ParquetImage)}):
        return found
    what = "cannot copy a task's Parquet images to a temporary file, in the folder that TMPDIR sets"
    with blame(what, OSError), (spool := Spool()).path.open("wb") as file:
        for row, image in sorted(rows.items(), key=lambda pair: (str(pair[1].group.path), pair[1].group.index)):
            with blame(f"cannot read {image} any more", *DECODING_FAULTS):
                content = image.content()
            found[row] = SpooledImage(image, spool, file.tell(), file.write(content))
    return found
