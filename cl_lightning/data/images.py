"""References to images, and their decoding."""

from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

# By Pillow's names. Its other formats hold no photographs, and EPS would run Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
SUFFIXES = tuple(suffix for suffix, kind in Image.registered_extensions().items() if kind in FORMATS)


def decode(content: bytes) -> Image.Image:
    """Decode an image file to RGB as a viewer shows it: upright, and over white where it is transparent."""
    image: Image.Image = Image.open(BytesIO(content), formats=FORMATS)
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@dataclass(frozen=True, slots=True)
class FileImage:
    path: str

    def __str__(self) -> str:
        return self.path

    def content(self) -> bytes:
        return Path(self.path).read_bytes()

    def open(self) -> Image.Image:
        return decode(self.content())


@dataclass(frozen=True, slots=True, eq=False)
class ArrayImage:
    """One row of an array of 8-bit images, grey or RGB."""

    pixels: np.ndarray
    row: int

    def __str__(self) -> str:
        return f"image {self.row}"

    def content(self) -> bytes:
        return repr(self.pixels.shape[1:]).encode() + self.pixels[self.row].tobytes()

    def open(self) -> Image.Image:
        return Image.fromarray(self.pixels[self.row]).convert("RGB")
