import struct
from io import BytesIO

import numpy as np
import pytest
import toys
from PIL import Image, ImageOps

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


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied(orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = saved(toys.photograph(0), kind, exif=exif)
    assert gap(decode(content), ImageOps.exif_transpose(Image.open(BytesIO(content)))) == 0


def test_a_tag_of_the_wrong_type_does_no_harm():
    tags = struct.pack("<HHIHH HHI4s", 0x0112, 3, 1, 6, 0, 0x011A, 2, 3, b"72")  # turned, and a resolution as text
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    assert decode(saved(toys.photograph(0, (48, 40)), "JPEG", exif=exif, dpi=(72, 72))).size == (40, 48)


def test_postscript_under_an_image_name_is_not_run():
    with pytest.raises(Image.UnidentifiedImageError):
        decode(saved(toys.photograph(0), "EPS"))
