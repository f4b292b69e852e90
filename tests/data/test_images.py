import hashlib
import struct
import zlib
from io import BytesIO

import numpy as np
import pytest
import toys
from PIL import Image, ImageCms, ImageDraw, ImageOps, PngImagePlugin

from cl_lightning.data import cache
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


def full_range(mode):
    return np.asarray(ImageOps.autocontrast(toys.photograph(0).convert(mode)))


def deep_colour_png(values):
    """Pillow writes no 16-bit colours."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", *values.shape[1::-1], 16, {3: 2, 4: 6}[values.shape[2]], 0, 0, 0)
    return toys.png_of(b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")


def deep_colour_tiff(values, order, is_compressed):
    height, width, _ = values.shape
    pixels = values.astype(f"{order}u2").tobytes()
    pixels = zlib.compress(pixels) if is_compressed else pixels
    tags = {256: width, 257: height, 258: 16, 259: 8 if is_compressed else 1, 262: 2, 273: 8, 277: 3, 279: len(pixels)}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(pixels))
    return start + pixels + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_any_number_of_bits_stored_in_more_reads_like_eight(bits):
    def deep(plain):
        return plain.astype(np.uint16) << (bits - 8) | np.uint16(2 ** (bits - 8) // 2)

    grey, colour = full_range("L"), full_range("RGB")
    for kind, dtype in (("PNG", np.uint16), ("TIFF", np.uint16), ("TIFF", np.int32)):
        assert gap(decode(saved(Image.fromarray(deep(grey).astype(dtype)), kind)), grey[..., None]) == 0
    opaque = np.dstack([deep(colour), np.full(grey.shape, 65535)])
    tiffs = [deep_colour_tiff(deep(colour), order, is_compressed) for order in "<>" for is_compressed in (False, True)]
    for content in (deep_colour_png(deep(colour)), deep_colour_png(opaque), *tiffs):
        assert gap(decode(content), colour) == 0


def test_a_hot_pixel_darkens_nothing():
    grey = full_range("L").copy()
    deep = grey.astype(np.uint16) << 4
    deep[0, 0], grey[0, 0] = 65535, 255
    assert gap(decode(saved(Image.fromarray(deep), "PNG")), grey[..., None]) == 0


@pytest.mark.parametrize("factor", [1, 256, 257])
def test_a_dark_picture_stays_dark_in_sixteen_bits(factor):
    dark = full_range("L") // 8
    assert gap(decode(saved(Image.fromarray(dark.astype(np.uint16) * factor), "PNG")), dark[..., None]) == 0


def icon(colour, mode="RGBA"):
    ImageDraw.Draw(image := Image.new("RGBA", (64, 64))).ellipse((8, 8, 56, 56), fill=colour)
    return image.convert(mode)


@pytest.mark.parametrize(("mode", "kind"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "GIF"), ("RGBA", "WEBP")])
@pytest.mark.parametrize("colour", ["white", "#eeeeee", "#fffbe0", "grey", "black"])
def test_an_icon_of_any_colour_stands_out_from_its_ground(colour, mode, kind):
    shown = decode(saved(icon(colour, mode), kind)).convert("L")
    assert abs(shown.getpixel((32, 32)) - shown.getpixel((0, 0))) > 100


def linear_profile():
    """sRGB's profile, with a gamma of 1 in place of its curve."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    start = profile.index(b"para") + 8
    return profile[:start] + struct.pack(">HHI", 0, 0, 1 << 16) + profile[start + 8 :]


@pytest.mark.parametrize(("mode", "kind"), [("RGB", "PNG"), ("RGBA", "PNG"), ("P", "PNG"), ("RGB", "TIFF")])
def test_a_colour_profile_is_applied(mode, kind):
    image = toys.photograph(0).convert(mode)
    linear = np.asarray(image.convert("RGB")) / 255
    expected = 255 * np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    assert gap(decode(saved(image, kind, icc_profile=linear_profile())), expected) < 2


def test_a_profile_that_is_srgb_damaged_or_for_another_colour_space_changes_nothing():
    srgb, image = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), toys.photograph(0)
    for picture, profile in ((image, srgb), (image, linear_profile()[:200]), (image.convert("L"), linear_profile())):
        assert gap(decode(saved(picture, "PNG", icc_profile=profile)), picture.convert("RGB")) == 0


@pytest.mark.parametrize("draft", [0, 64])
@pytest.mark.parametrize("is_progressive", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_a_jpeg_needs_all_its_pixels_but_no_end_marker(seed, is_progressive, draft):
    content = saved(toys.photograph(seed, (200, 160)), "JPEG", quality=95, progressive=is_progressive)
    for cut in (1, 2):
        assert gap(decode(content[:-cut]), decode(content)) == 0
    with pytest.raises(OSError, match=r"truncated|broken"):
        decode(content[: len(content) * 2 // 3], draft)


def test_large_or_damaged_metadata_does_no_harm():
    (notes := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", "<li>abc</li>" * 400_000, zip=True)
    cases = [("PNG", {"pnginfo": notes}), ("PNG", {"icc_profile": bytes(3_000_000)})]
    cases += [(kind, {"exif": b"Exif\0\0garbage!garbage", "lossless": True}) for kind in ("PNG", "WEBP")]
    for kind, options in cases:
        assert gap(decode(saved(toys.photograph(0), kind, **options)), toys.photograph(0)) == 0


def test_a_change_of_decoding_comes_with_a_new_cache():
    """If this fails, raise the cache's version, and put it here with the new hash."""
    ramp = np.arange(64 * 64, dtype=np.uint16).reshape(64, 64)
    colours = Image.fromarray(np.dstack([ramp, ramp // 16, ramp.T]).astype(np.uint8))
    files = [saved(Image.fromarray(ramp >> shift), "PNG") for shift in (0, 2, 4)]
    files += [saved(icon(colour), "PNG") for colour in ("white", "red", (9, 9, 9, 128))]
    files += [saved(colours.convert("CMYK"), "TIFF"), deep_colour_png(np.dstack([ramp] * 3))]
    digest = hashlib.sha256(b"".join(decode(content).tobytes() for content in files)).hexdigest()
    assert (cache.FORMAT_VERSION, digest[:16]) == (2, "a41fae1d1e71cde8")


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
