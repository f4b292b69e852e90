from io import BytesIO

import numpy as np
import pytest
import toys
from PIL import Image

from cl_lightning.data.images import decode


def saved(image, kind, **options):
    image.save(buffer := BytesIO(), kind, **options)
    return buffer.getvalue()


def gap(first, second):
    return np.abs(np.asarray(first).astype(int) - np.asarray(second)).max()


@pytest.mark.parametrize(
    ("mode", "kind"), [("RGB", "BMP"), ("RGBA", "PNG"), ("CMYK", "TIFF"), ("L", "PNG"), ("P", "GIF")]
)
def test_every_mode_decodes_to_rgb(mode, kind):
    image = toys.photograph(0).convert(mode)
    assert gap(decode(saved(image, kind)), image.convert("RGB")) == 0


def test_sixteen_bits_are_scaled_not_clipped():
    grey = toys.photograph(0).convert("L")
    assert (
        gap(decode(saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), "PNG")), grey.convert("RGB")) == 0
    )


def test_transparent_pixels_are_white():
    assert decode(saved(Image.new("RGBA", (2, 2), (9, 9, 9, 0)), "PNG")).getpixel((0, 0)) == (255, 255, 255)


def test_exif_rotation_is_applied():
    upright, exif = toys.photograph(0), Image.Exif()
    exif[0x0112] = 6
    assert gap(decode(saved(upright.rotate(90, expand=True), "PNG", exif=exif)), upright) == 0


def test_postscript_under_an_image_name_is_not_run():
    with pytest.raises(Image.UnidentifiedImageError):
        decode(saved(toys.photograph(0), "EPS"))
