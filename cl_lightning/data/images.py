"""References to images, and their decoding."""

import threading
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from cl_lightning.tasks.samples import DECODING_FAULTS

# By Pillow's names. Its other formats hold no photographs, and EPS would run Ghostscript.
FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF"]
SUFFIXES = (*(suffix for suffix, kind in Image.registered_extensions().items() if kind in FORMATS), ".heic", ".heif")
TURNS = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}  # from EXIF's orientation to Pillow's `Transpose`
HEIC_MARKS = (b"ftyphei", b"ftyphev", b"ftypmif")  # from a file's fifth byte on
MOST_PIXELS = 2**27  # a decoded image takes four bytes for each, and several are decoded at once
MOST_ASPECT = 1000  # resizing the shorter side blows a longer strip up to more than that
_loading = threading.Lock()  # Pillow reads an opened image's file at its first use, which two threads must not share
with suppress(ImportError):
    from pillow_heif import register_heif_opener

    register_heif_opener()
    FORMATS.append("HEIF")


def is_image(path: str) -> bool:
    """Go by the suffix, and else by the first bytes. A camera's raw file would pass for a TIFF of its thumbnail."""
    if path.lower().endswith(SUFFIXES):
        return True
    with suppress(*DECODING_FAULTS):
        if Path(path).is_file():
            with Image.open(path, formats=[kind for kind in FORMATS if kind != "TIFF"]):
                return True
    return False


def decode(content: bytes, draft: bool = False) -> Image.Image:
    """Decode an image file to RGB as a viewer shows it. With `draft`, a JPEG comes at an eighth of its size."""
    if "HEIF" not in FORMATS and content.startswith(HEIC_MARKS, 4):
        raise ValueError("HEIC needs `pip install 'cl-lightning[heic]'`")
    try:
        image = Image.open(BytesIO(content), formats=FORMATS)
    except Image.DecompressionBombError:  # Pillow's own limit is higher
        raise ValueError(f"it has more than the limit of {MOST_PIXELS:,} pixels") from None
    return as_shown(image, draft)


def as_shown(image: Image.Image, draft: bool = False) -> Image.Image:
    """Return it in RGB, upright, and over white where it is transparent. Its size is checked before it is decoded."""
    if image.width * image.height > MOST_PIXELS:
        raise ValueError(f"it has {image.width:,} × {image.height:,} pixels, and the limit is {MOST_PIXELS:,} in all")
    if max(image.size) > MOST_ASPECT * min(image.size):
        raise ValueError(f"it has {image.width:,} × {image.height:,} pixels, and the limit is {MOST_ASPECT:,} to 1")
    if draft and image.format != "HEIF":
        image.draft(None, (1, 1))
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers, of no fixed range")
    image.load()  # which turns a TIFF itself
    # Pillow's `exif_transpose` also writes the tags back, and fails on those that some cameras get wrong.
    if (turn := TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
        image = image.transpose(Image.Transpose(turn))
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

    def open(self, draft: bool = False) -> Image.Image:
        return decode(self.content(), draft)


@dataclass(frozen=True, slots=True, eq=False)
class ArrayImage:
    """One row of an array of 8-bit images, grey or RGB."""

    pixels: np.ndarray
    row: int

    def __str__(self) -> str:
        return f"image {self.row}"

    def content(self) -> bytes:
        return repr(self.pixels.shape[1:]).encode() + self.pixels[self.row].tobytes()

    def open(self, draft: bool = False) -> Image.Image:
        return Image.fromarray(self.pixels[self.row]).convert("RGB")


@dataclass(frozen=True, slots=True, eq=False)
class PillowImage:
    """An image that the caller has opened, and keeps as it is."""

    image: Image.Image

    def __str__(self) -> str:
        return str(getattr(self.image, "filename", ""))

    def content(self) -> bytes:
        picture = self.open()
        return repr(picture.size).encode() + picture.tobytes()

    def open(self, draft: bool = False) -> Image.Image:
        with _loading:
            try:
                self.image.load()
            except AssertionError:
                raise ValueError("its file was closed before it was read") from None
            return as_shown(self.image)
