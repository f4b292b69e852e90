"""Keeps a tuned ViT's packed tensors in the cache folder, so that it starts again without its library or its file."""

import hashlib
import json
import os
import zlib
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from PIL import Image
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from cl_lightning.data.framing import centre_crop
from cl_lightning.encoders.tower import Preprocessing
from cl_lightning.encoders.vit import Packed, TunedViT
from cl_lightning.utils.files import cache_folder

FORMAT_VERSION = 2  # also counts changes to the arithmetic of int8, and to its check
FAULTS = (OSError, SafetensorError, KeyError, TypeError, ValueError)


def _checksum(tensors: dict[str, Tensor], text: str) -> str:
    crc = zlib.crc32(text.encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, crc)
    return str(crc)


def _with_own_crop(preprocessing: Preprocessing) -> Preprocessing:
    how = preprocessing.description
    filter = Image.Resampling[how["interpolation"].upper()]
    return preprocessing._replace(
        crop=partial(centre_crop, side=preprocessing.size[0], share=how.get("crop_pct", 1), filter=filter)
    )


class PackedCache:
    """It only saves time, so a file that cannot be read or written is no error."""

    def __init__(self, *identity: object, fingerprint: str | None) -> None:
        """Where the weights' library is loaded anyway, its `fingerprint` must be the one that they were packed with."""
        self.fingerprint = fingerprint
        name = hashlib.sha256(repr(identity).encode(errors="surrogatepass")).hexdigest()[:32]
        self.path = cache_folder() / f"weights-v{FORMAT_VERSION}" / f"{name}.safetensors"

    def read(self) -> TunedViT | None:
        with suppress(*FAULTS), safe_open(self.path, "pt") as file:
            tensors, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
            is_current = self.fingerprint in (None, metadata["fingerprint"])
            if is_current and metadata["crc"] == _checksum(tensors, metadata["settings"]):
                settings, (size, mean, std, description) = json.loads(metadata["settings"])
                preprocessing = _with_own_crop(Preprocessing(tuple(size), mean, std, Image.Image.copy, description))
                tower = TunedViT(Packed(tensors, *settings), preprocessing, torch.device("cpu"))
                tower.fingerprint = metadata["fingerprint"]
                return tower
        return None

    def write(self, packed: Packed, preprocessing: Preprocessing, fingerprint: str) -> None:
        """Write it, if `centre_crop` gives the very pixels that the model's library does."""
        partial_file = self.path.with_suffix(f".{os.getpid()}.partial")  # several ranks may write at once
        with suppress(*FAULTS):
            noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(301, 402, 3), dtype=np.uint8))
            own = _with_own_crop(preprocessing).crop
            if any(own(x) != preprocessing.crop(x) for x in map(noise.resize, [(402, 301), (33, 50), (300, 300)])):
                return
            tensors = {name: x.detach().contiguous().clone() for name, x in packed.tensors.items()}
            text = json.dumps([packed[1:], [*preprocessing[:3], preprocessing.description]])
            self.path.parent.mkdir(parents=True, exist_ok=True)
            try:
                save_file(
                    tensors,
                    partial_file,
                    {"settings": text, "crc": _checksum(tensors, text), "fingerprint": fingerprint},
                )
                partial_file.replace(self.path)
            finally:
                partial_file.unlink(missing_ok=True)
