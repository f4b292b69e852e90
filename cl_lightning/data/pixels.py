"""From the pixels of any depth, colour space and opacity to 8-bit sRGB."""

from functools import lru_cache
from io import BytesIO

import numpy as np
from PIL import Image, ImageCms

COLOUR_SPACES = {"RGB ": "RGB", "CMYK": "CMYK", "GRAY": "L"}  # a profile's, and Pillow's mode for it
LIGHT = 224  # a grey from here on hardly shows on white
DARK_GROUND = (96, 96, 96)  # which also shows an icon's black parts


def to_eight_bits(values: np.ndarray) -> np.ndarray:
    """Scale integers by the least even number of bits that holds them, since cameras store 10 or 12 bits in 16.

    >>> [to_eight_bits(np.array([3, top])).tolist() for top in (255, 1023, 4095, 65535)]
    [[3, 255], [0, 255], [0, 255], [0, 255]]
    """
    values = values.astype(np.int64) - min(int(values.min()), 0)
    top = int(np.quantile(values, 0.999, method="higher"))  # a few hot pixels must not darken the rest
    bits = max(8, (top.bit_length() + 1) // 2 * 2)
    low, high = values & 255, values >> 8
    if bits < 16 and (not low.any() or (low == high).all()):  # a dark picture of 8 bits, widened to 16
        bits = 16
    return (values >> (bits - 8)).clip(max=255).astype(np.uint8)


@lru_cache(maxsize=8)
def _transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """Return None for a profile that is sRGB already, and for a damaged one, which viewers ignore too."""
    try:
        source = ImageCms.ImageCmsProfile(BytesIO(profile))
        mode = COLOUR_SPACES[source.profile.xcolor_space]
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except OSError, KeyError, ValueError, ImageCms.PyCMSError:
        return None
    probe = Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None


def to_srgb(image: Image.Image, profile: object) -> Image.Image:
    """Return the colours alone, through an ICC profile if there is one for their colour space."""
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB"
    if isinstance(profile, bytes) and (transform := _transform(profile)) and transform.input_mode == mode:
        return transform.apply(image.convert(mode))
    return image.convert("RGB")


def on_ground(colours: Image.Image, alpha: Image.Image) -> Image.Image:
    """Lay a picture over white, or over dark grey if it is a light shape, which would vanish on white.

    A light photograph with a few transparent pixels is no such shape.
    """
    greys = colours.convert("L").histogram(alpha)
    shown = sum(greys)
    is_light = sum(greys[LIGHT:]) >= shown / 2 > 0
    is_shape = shown < 0.8 * alpha.width * alpha.height or max(greys) > 0.9 * shown
    ground = DARK_GROUND if is_light and is_shape else "white"
    return Image.composite(colours, Image.new("RGB", colours.size, ground), alpha)
