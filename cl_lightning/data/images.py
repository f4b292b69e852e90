"""References to images, and their decoding."""

import os
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import ExifTags, Image, ImageFile, PngImagePlugin

from cl_lightning.data.pixels import on_ground, to_eight_bits, to_srgb
from cl_lightning.tasks.samples import DECODING_FAULTS, OnDisk

# By Pillow's names. Its other formats hold no photographs, and EPS would run Ghostscript.
FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF"]
SUFFIXES = (*(suffix for suffix, kind in Image.registered_extensions().items() if kind in FORMATS), ".heic", ".heif")
TURNS = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}  # from EXIF's orientation to Pillow's `Transpose`
HEIC_MARKS = (b"ftyphei", b"ftyphev", b"ftypmif")  # from a file's fifth byte on
MOST_PIXELS = 2**27  # a decoded image takes four bytes for each, and several are decoded at once
MOST_ASPECT = 1000  # resizing the shorter side blows a longer strip up to more than that
END_OF_JPEG = b"\xff\xd9"
OTHER_BYTE_ORDER = {"16B": "16L", "16L": "16B", "16N": "16B"}  # as Pillow's raw modes end
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # editors write megabytes of XMP and ICC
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


def decode(content: bytes, draft: int = 0) -> Image.Image:
    """Decode an image file to sRGB as a viewer shows it. A JPEG may be reduced until a side is `draft` pixels.

    If a change here changes any pixel, raise the cache's `FORMAT_VERSION`.
    """
    if "HEIF" not in FORMATS and content.startswith(HEIC_MARKS, 4):
        raise ValueError("HEIC needs `pip install 'cl-lightning[heic]'`")
    return as_shown(_read(content, draft))


def _open(content: bytes, draft: int = 0) -> ImageFile.ImageFile:
    """Read the header alone."""
    try:
        image = Image.open(BytesIO(content), formats=FORMATS)
    except Image.DecompressionBombError:  # Pillow's own limit is higher
        raise ValueError(f"it has more than the limit of {MOST_PIXELS:,} pixels") from None
    _check_limits(image)
    if draft and image.format != "HEIF":
        image.draft(None, (draft, draft))
    return image


def check_size(width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise ValueError(f"it has {width:,} × {height:,} pixels, and the limit is {MOST_PIXELS:,} in all")
    if not width or not height:
        raise ValueError(f"it is empty, with {width:,} × {height:,} pixels")
    if max(width, height) > MOST_ASPECT * min(width, height):
        raise ValueError(f"it has {width:,} × {height:,} pixels, and the limit is {MOST_ASPECT:,} to 1")


def _check_limits(image: Image.Image) -> None:
    check_size(*image.size)
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers, of no fixed range")


def _read(content: bytes, draft: int) -> Image.Image:
    image = _open(content, draft)
    low_bytes = _low_byte_tiles(image)
    try:
        image.load()  # which turns a TIFF itself
    except OSError:
        if image.format not in ("JPEG", "MPO"):
            raise
        # Pillow's LOAD_TRUNCATED_IMAGES would also accept half a picture. If all its pixels are there, it does not
        # matter what follows them.
        body = content.removesuffix(END_OF_JPEG[:1])
        image, other = (_open(body + filler * 16 + END_OF_JPEG) for filler in (b"\x00", b"\xa5"))
        if image.tobytes() != other.tobytes():
            raise
    if low_bytes:
        (low := _open(content)).tile = low_bytes
        pixels = np.array(image)
        pixels[..., :3] = to_eight_bits(pixels[..., :3].astype(np.uint16) << 8 | np.asarray(low)[..., :3])
        image.paste(Image.fromarray(pixels))
    return image


def _low_byte_tiles(image: ImageFile.ImageFile) -> list[Any]:
    """Pillow reads the high bytes of 16-bit colours. Return tiles that read the low ones, or none for other images."""
    tiles = []
    for tile in image.tile if image.format in ("PNG", "TIFF") else ():
        raw_mode, *rest = (tile.args,) if isinstance(tile.args, str) else cast(tuple, tile.args)
        bands, _, order = raw_mode.partition(";")
        if bands in ("RGB", "RGBA") and order in OTHER_BYTE_ORDER:
            tiles.append(tile._replace(args=(f"{bands};{OTHER_BYTE_ORDER[order]}", *rest)))
    return tiles


def as_shown(image: Image.Image) -> Image.Image:
    """Return it upright, opaque and in 8-bit sRGB."""
    profile = image.info.get("icc_profile")
    # Pillow's `exif_transpose` also writes the tags back, and fails on those that some cameras get wrong.
    with suppress(*DECODING_FAULTS):  # viewers ignore tags that they cannot read
        if (turn := TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
            image = image.transpose(Image.Transpose(turn))
    if image.mode.startswith("I"):  # which `convert` would clip
        image = Image.fromarray(to_eight_bits(np.asarray(image)))
    if not image.has_transparency_data:
        return to_srgb(image, profile)
    image = image.convert("LA" if image.mode in ("L", "LA") else "RGBA")
    return on_ground(to_srgb(image, profile), image.getchannel("A"))


def pixel_content(picture: Image.Image) -> bytes:
    """Return bytes that two decoded pictures share if they are identical."""
    return repr(picture.size).encode() + picture.tobytes()


@dataclass(frozen=True, slots=True)
class FileImage(OnDisk):
    path: str

    def __str__(self) -> str:
        return self.path

    def content(self) -> bytes:
        return Path(self.path).read_bytes()

    def status(self) -> os.stat_result:
        return Path(self.path).stat()

    def open(self, draft: int = 0) -> Image.Image:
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

    def open(self, draft: int = 0) -> Image.Image:
        return Image.fromarray(self.pixels[self.row]).convert("RGB")


@dataclass(frozen=True, slots=True, eq=False)
class MemoryImage:
    """An image that the caller holds. Its `str` is its file's name, and is empty if it has none.

    Formatted into a message, an image without a name gives its `position` among the caller's, such as `images[3]`.
    """

    position: str = field(default="", kw_only=True)

    def __str__(self) -> str:
        return ""

    def __format__(self, spec: str) -> str:
        return format(str(self) or self.position, spec)


@dataclass(frozen=True, slots=True, eq=False)
class BytesImage(MemoryImage):
    """The contents of an image file."""

    data: bytes = field(repr=False)
    name: str = ""

    def __str__(self) -> str:
        return self.name

    def content(self) -> bytes:
        return self.data

    def open(self, draft: int = 0) -> Image.Image:
        return decode(self.data, draft)


@dataclass(frozen=True, slots=True, eq=False)
class PixelsImage(MemoryImage):
    """8-bit pixels, as (height, width, channels): grey, RGB or RGBA."""

    pixels: np.ndarray = field(repr=False)

    def content(self) -> bytes:
        return pixel_content(self.open())

    def open(self, draft: int = 0) -> Image.Image:
        return as_shown(Image.fromarray(self.pixels[..., 0] if self.pixels.shape[2] == 1 else self.pixels))


@dataclass(frozen=True, slots=True, eq=False)
class PillowImage(MemoryImage):
    """An image that the caller has opened, and keeps as it is."""

    image: Image.Image

    def __str__(self) -> str:
        return str(getattr(self.image, "filename", ""))

    def content(self) -> bytes:
        return pixel_content(self.open())

    def open(self, draft: int = 0) -> Image.Image:
        with _loading:
            _check_limits(self.image)
            try:
                self.image.load()
            except AssertionError:
                raise ValueError("its file was closed before it was read") from None
            return as_shown(self.image)
