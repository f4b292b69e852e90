import os
import pickle
import subprocess
import sys
from io import BytesIO, StringIO

import numpy as np
import pytest
import torch
from data.test_images import deep_colour_png, saved
from PIL import Image

from cl_lightning.data.checking import check_each
from cl_lightning.data.images import FileImage, decode
from cl_lightning.data.sources.folders import read_folders
from cl_lightning.data.sources.memory import list_images, read_memory
from cl_lightning.data.splits import hold_out
from cl_lightning.tasks.distributed import ALONE
from cl_lightning.tasks.samples import content_key
from cl_lightning.utils.errors import InputError


def noise(*shape, seed=0, top=256, dtype=np.uint8):
    return np.random.default_rng(seed).integers(top, size=shape).astype(dtype)


def png(pixels):
    return saved(Image.fromarray(pixels.squeeze()), "PNG")


def pixels_of(images):
    return [np.asarray(image.open()).tolist() for image in list_images(images)]


FORMS = {
    "uint8": lambda x: x,
    "int64": lambda x: x.astype(np.int64),
    "unit floats": lambda x: x / 255,
    "overshooting floats": lambda x: x / 255 * 1.0002 - 0.0001,
    "float16": lambda x: (x / 255).astype(np.float16),
    "whole floats": lambda x: x.astype(np.float32),
    "widened to 16 bits": lambda x: (x.astype(np.uint16) * 257).astype(">u2"),
    "negative strides": lambda x: np.flip(np.flip(x).copy()),
    "tensor": torch.tensor,
    "bfloat16": lambda x: torch.tensor(x / 255).bfloat16(),
    "with a gradient": lambda x: torch.tensor(x / 255, requires_grad=True),
}


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_array_gives_the_pixels_of_its_png(form, channels):
    batch = noise(3, 9, 14, channels)
    wanted, before = [np.asarray(decode(png(image))).tolist() for image in batch], batch.copy()
    for layout in (batch, batch.transpose(0, 3, 1, 2)):
        assert pixels_of(form(layout)) == pixels_of(map(form, layout)) == wanted
    assert channels > 1 or pixels_of(form(batch[0, :, :, 0])) == wanted[:1]
    assert (batch == before).all()


@pytest.mark.parametrize("top", [2**10, 2**12, 2**16])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_sixteen_bits_are_scaled_as_in_a_file(channels, top):
    values = noise(9, 14, channels, top=top, dtype=np.uint16)
    assert pixels_of(values) == pixels_of(png(values) if channels == 1 else deep_colour_png(values))


def test_a_mask_is_black_and_white():
    mask = noise(9, 14, top=2, dtype=bool)
    assert pixels_of(mask) == pixels_of(mask.astype(float)) == pixels_of(png(mask))


def test_a_dark_image_has_the_range_of_its_batch():
    batch = np.stack([noise(9, 14, 3, top=2), noise(9, 14, 3)])
    assert pixels_of(batch.astype(float)) == pixels_of(batch)


def test_an_eight_bit_batch_is_not_copied():
    batch = noise(5, 3, 9, 14)
    images = list_images([batch, torch.from_numpy(batch)])
    assert sum(np.shares_memory(image.pixels, batch) for image in images) == 10


def test_an_iterator_may_reuse_its_buffer():
    batch, buffer = noise(3, 9, 14, 3), np.empty((9, 14, 3), np.uint8)
    assert pixels_of(np.positive(frame, out=buffer) for frame in batch) == pixels_of(batch)


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        (noise(9, 14, 3) / 128 - 1, "as if normalised"),
        (noise(9, 14, 3) * 0.9, "not whole numbers. Divide"),
        (np.full((9, 14), np.nan), "NaN"),
        (torch.full((9, 14), torch.inf), "infinity"),
        (noise(9, 14, top=999, dtype=int), "as uint16"),
        (noise(9, 14, dtype=np.int8), "run from -1"),
        (noise(9, 14, dtype=complex), "complex128"),
        (noise(3, 9, 4), "first or last. Pass Pillow's"),
        (noise(5, 9, 14), r"batch\[..., None\]"),
        (noise(9), "2 or 3 axes"),
        (noise(0, 14, 3), "empty"),
        (noise(2, 2001), "1,000 to 1"),
        (np.broadcast_to(0.5, (20_000, 20_000)), "in all"),
        (torch.empty(9, 14, device="meta"), "meta"),
        (StringIO("text"), "'rb'"),
        ({"cat": []}, "not dict"),
        (None, "not NoneType"),
    ],
)
def test_doubtful_input_is_refused_in_one_line_with_its_position(item, cause):
    with pytest.raises(InputError, match=rf"^cannot \w+ images\[1\]: .*{cause}.*\Z"):
        list_images([noise(9, 14), item])


def test_files_bytes_and_paths_mix(tmp_path):
    (path := tmp_path / "a.png").write_bytes(content := png(noise(9, 14, 3)))
    with path.open("rb") as file:
        in_memory = [content, bytearray(content), memoryview(content), BytesIO(content)]
        images = list_images([in_memory, file, tmp_path, np.array([str(path)]), noise(0, 9, 14, 3)])
    assert [*map(str, images)] == [""] * 4 + [str(path)] * 3
    assert {*map(content_key, pickle.loads(pickle.dumps(images)))} == {content_key(FileImage(str(path)))}
    with pytest.raises(InputError, match="closed file"):
        list_images(file)


def test_an_upload_that_was_read_is_read_from_its_start_and_left_where_it_was():
    upload = BytesIO(content := png(noise(9, 14)))
    upload.read(20)
    assert pixels_of(upload) == pixels_of(content)
    assert upload.tell() == 20


def test_a_stream_is_read_once():
    reader, writer = os.pipe()
    os.write(writer, content := png(noise(9, 14)))
    os.close(writer)
    with os.fdopen(reader, "rb") as stream:
        (image,) = list_images(stream)
    assert (str(image), image.content(), image.content()) == ("", content, content)


def test_an_unreadable_item_is_called_by_its_position():
    with pytest.raises(InputError, match=r"images\[1\]: not an image\n  images\[2\]\[0\]: it is empty"):
        check_each(list_images([noise(2, 9, 14, 3), b"text", [Image.new("L", (0, 0))]]), ALONE)


def test_classes_are_named_and_ordered_as_folders_are(tmp_path):
    classes = {key: png(noise(9, 14, seed=seed)) for seed, key in enumerate(["e\u0301", np.int64(10), 9, np.str_("Z")])}
    for key, content in classes.items():
        (tmp_path / str(key)).mkdir()
        (tmp_path / str(key) / "a.png").write_bytes(content)
    source, folders = read_memory(classes), read_folders(tmp_path)
    assert (source.classes, source.test, {*map(type, source.classes)}) == (folders.classes, None, {str})
    assert (source.train.keys, source.train.labels.tolist()) == (folders.train.keyed().keys, [0, 1, 2, 3])


@pytest.mark.parametrize("seed", range(3))
def test_the_held_out_images_do_not_depend_on_order_or_form(seed):
    batch = noise(20, 9, 14, 3, seed=seed)[[*range(20), 0, 0]]
    shuffled = [Image.fromarray(image) for image in np.random.default_rng(seed).permutation(batch)]
    first, second = (read_memory({"cat": images}).train for images in (batch, shuffled))
    assert len(first.ids.unique()) == 22
    assert hold_out(first, 0.2)[1].keys == hold_out(second, 0.2)[1].keys


@pytest.mark.parametrize(
    ("classes", "cause"),
    [
        ({}, "no classes"),
        *(({key: b""}, "must be text") for key in ("", " ", None, True, 1.5)),
        ({1: b"", "1": b""}, "same name"),
        ({"é": b"", "e\u0301": b""}, "same name"),
        ({"cat": []}, "'cat' has no images"),
        ({"cat": [b"", noise(9)]}, r"images\['cat'\]\[1\]"),
        ({"cat": [Image.new("F", (9, 9))]}, r"images\['cat'\]\[0\]: its pixels are floating"),
    ],
)
def test_doubtful_classes_are_refused(classes, cause):
    with pytest.raises(InputError, match=cause):
        read_memory(classes)


def test_it_imports_neither_lightning_nor_torchvision():
    code = "import sys, cl_lightning.data.sources.memory; sys.exit(len({'lightning', 'torchvision'} & {*sys.modules}))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
