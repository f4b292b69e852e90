"""Images that a program hands over: paths, bytes, file objects, Pillow's images, arrays and tensors."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from numbers import Integral
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cl_lightning.data.images import BytesImage, FileImage, PillowImage, PixelsImage, check_size
from cl_lightning.data.pixels import to_eight_bits
from cl_lightning.data.sources.folders import images_below, warn_of
from cl_lightning.data.sources.source import Source, canonical, ids_of
from cl_lightning.tasks.samples import DECODING_FAULTS, ImageRef, Samples, content_key
from cl_lightning.utils.errors import InputError, blame

Buffer = bytes | bytearray | memoryview
type Images = str | os.PathLike[str] | Buffer | IO[bytes] | Image.Image | np.ndarray | Tensor | Iterable[Images]

CHANNELS = (1, 3, 4)  # grey, RGB and RGBA
ROUNDING = 0.49 / 255  # floats this far outside 0 to 1, as resizing leaves them, still round to 0 or 255


def _as_batch(array: np.ndarray) -> np.ndarray:
    """Return a view of the shape (images, height, width, channels).

    Three axes are always one image. Were (N, H, W) a grey batch, a last batch of three would pass for a colour image.
    """
    if array.ndim == 2:
        return array[None, :, :, None]
    if array.ndim not in (3, 4):
        raise ValueError(f"its shape is {array.shape}. Pass an image of 2 or 3 axes, or a batch of 4")
    batch = array if array.ndim == 4 else array[None]
    is_first, is_last = batch.shape[1] in CHANNELS, batch.shape[3] in CHANNELS
    if is_first and is_last:
        raise ValueError(f"its shape {array.shape} could have the channels first or last. Pass Pillow's images instead")
    if not is_first and not is_last:
        raise ValueError(
            f"its shape {array.shape} has no axis of 1, 3 or 4 channels, first or last. "
            "A batch of grey images needs one too: pass `batch[..., None]`"
        )
    return batch if is_last else batch.transpose(0, 2, 3, 1)


def _from_sixteen_bits(image: np.ndarray) -> np.ndarray:
    """Scale the colours as those of a file are. Alpha always has the full range."""
    return np.dstack([to_eight_bits(image[..., :3]), (image[..., 3:] >> 8).astype(np.uint8)])


def _eight_bit_images(batch: np.ndarray) -> Iterable[np.ndarray]:
    """The range of floats is judged over the whole batch, so that a dark image is read as the others are."""
    if batch.dtype == np.uint8 or not len(batch):
        return batch
    if batch.dtype.type is np.uint16:
        return map(_from_sixteen_bits, batch)
    if batch.dtype.kind not in "biuf":
        raise ValueError(f"its type is {batch.dtype}. Pass integers from 0 to 255, or floats from 0 to 1")
    low, high = float(batch.min()), float(batch.max())
    values = f"its {batch.dtype} values run from {low:.4g} to {high:.4g}"
    if not np.isfinite([low, high]).all():
        raise ValueError("it holds NaN or infinity. Pass finite values from 0 to 1")
    if batch.dtype.kind in "bf" and low >= -ROUNDING and high <= 1 + ROUNDING:
        return (np.rint(image.astype(np.float32) * 255).astype(np.uint8) for image in batch)
    if low < 0 and batch.dtype.kind == "f":
        raise ValueError(f"{values}, as if normalised. Pass values from 0 to 1: the model normalises them itself")
    if low < 0 or high > 255:
        raise ValueError(f"{values}. Scale them to 0 to 255, or pass a 16-bit image as uint16")
    if any((image % 1).any() for image in batch):
        raise ValueError(f"{values}, and are not whole numbers. Divide them by 255, or clip them to 0 to 1")
    return (image.astype(np.uint8) for image in batch)


def _from_array(array: np.ndarray | Tensor, position: str, copy: bool) -> list[PixelsImage]:
    with blame(f"cannot use {position}", ValueError, TypeError, NotImplementedError):
        if isinstance(array, Tensor):  # NumPy has no bfloat16
            array = (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)
        batch = _as_batch(np.array(array) if copy else np.asarray(array))
        try:
            check_size(batch.shape[2], batch.shape[1])
        except ValueError as error:
            raise ValueError(f"{error}. Check how it was cropped or resized") from None
        return [
            PixelsImage(pixels, position=f"{position}[{row}]" if array.ndim == 4 else position)
            for row, pixels in enumerate(_eight_bit_images(batch))
        ]


def _from_file_object(file: Any, position: str) -> BytesImage:
    """Read it from its start, as Pillow does, and leave it where it was. A stream gives what is left of it."""
    with blame(f"cannot read {position}", OSError, ValueError):
        if not isinstance(file.read(0), Buffer):
            raise ValueError("its `read` returns no bytes. Open the file in the mode 'rb', or pass its bytes")
        if hasattr(file, "seekable") and file.seekable():
            offset = file.tell()
            file.seek(0)
            data = file.read()
            file.seek(offset)
        else:
            data = file.read()
    name = getattr(file, "filename", None) or getattr(file, "name", None)  # an upload's `name` is its form field's
    return BytesImage(bytes(data), os.fsdecode(name) if isinstance(name, str | os.PathLike) else "", position=position)


def _from_path(path: Path, left_out: list[str]) -> list[FileImage]:
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    if not path.is_dir():
        return [FileImage(str(path))]
    if below := [image for _, image in images_below(path, left_out)]:
        return below
    raise InputError(f"{path} holds no images.")


def _walk(images: Any, position: str, left_out: list[str], copy: bool = False) -> Iterator[ImageRef]:
    """The arrays of an iterator are copied, since it may fill one buffer again and again, as a video reader does."""
    if isinstance(images, str | os.PathLike):
        yield from _from_path(Path(images).expanduser(), left_out)
    elif isinstance(images, Image.Image):
        yield PillowImage(images, position=position)
    elif isinstance(images, Buffer):
        yield BytesImage(bytes(images), position=position)
    elif isinstance(images, np.ndarray) and images.dtype.kind in "OUT":  # of paths, or of images of several sizes
        yield from _walk(images.tolist(), position, left_out, copy)
    elif isinstance(images, np.ndarray | Tensor):
        yield from _from_array(images, position, copy)
    elif hasattr(images, "read"):
        yield _from_file_object(images, position)
    elif isinstance(images, Iterable) and not isinstance(images, Mapping):
        for index, each in enumerate(images):
            yield from _walk(each, f"{position}[{index}]", left_out, copy or isinstance(images, Iterator))
    else:
        raise InputError(
            f"cannot use {position}: images must be paths, bytes, binary files, Pillow's images, arrays or tensors, "
            f"not {type(images).__name__}."
        )


def list_images(images: Images, position: str = "images") -> list[ImageRef]:
    """Replace each batch by its images, and each folder by those below it, in the order of their names.

    Messages call an item by `position` and its index, as in `images[3]`.
    """
    left_out: list[str] = []
    found = list(_walk(images, position, left_out))
    warn_of(left_out)
    return found


def _class_name(key: object) -> str:
    if isinstance(key, bool) or not isinstance(key, str | Integral) or not str(key).strip():
        raise InputError(f"A class's name must be text that is not empty, or a whole number, not {key!r}.")
    return canonical(str(key))


def _read_class(name: str, label: int, images: Images) -> Samples:
    """Order and name the images by their contents, so that the caller's order decides nothing."""
    keyed = []
    for image in list_images(images, f"images[{name!r}]"):
        with blame(f"cannot read {image}", *DECODING_FAULTS):
            keyed.append((content_key(image), image))
    if not keyed:
        raise InputError(f"The class {name!r} has no images.")
    # Of identical images, the one with the shortest path is kept later. It must always have the same id.
    keys, items = zip(*sorted(keyed, key=lambda pair: (pair[0], len(str(pair[1])))), strict=True)
    ids = ids_of(f"{name}/{key.hex()}/{number}" for key, same in groupby(keys) for number, _ in enumerate(same))
    return Samples(torch.full_like(ids, label), ids, items, keys)


def read_memory(classes: Mapping[str, Images]) -> Source:
    """Make an unsplit source of each class's images, with the classes in the order of their names."""
    keys: dict[str, str] = {}
    for key in classes:
        if (name := _class_name(key)) in keys:
            raise InputError(f"The classes {keys[name]!a} and {key!a} have the same name. Merge them.")
        keys[name] = key
    if not keys:
        raise InputError('There are no classes to learn. Pass them as in {"cat": images}.')
    names = sorted(keys)
    first, *others = (_read_class(name, label, classes[keys[name]]) for label, name in enumerate(names))
    return Source(names, sum(others, first), None)
