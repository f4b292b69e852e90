"""Matrices with a row for each image, which must not fill the memory however many images there are."""

import shutil
import tempfile

import numpy as np
import torch
from torch import Tensor

from cl_lightning.utils.errors import InputError, blame
from cl_lightning.utils.files import cache_folder

MOST_BYTES_IN_MEMORY = 2**28


def empty_table(rows: int, width: int) -> Tensor:
    """Return a float32 matrix. A large one is mapped from a temporary file, so the system keeps only what it can spare.

    The file lies beside the cache, because the usual folder for temporary files is often in memory itself.
    """
    if (size := 4 * rows * width) <= MOST_BYTES_IN_MEMORY:
        return torch.empty(rows, width)
    what = f"cannot hold the features of {rows:,} images in {(folder := cache_folder())}"
    with blame(what, OSError):
        folder.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(folder).free < size:  # a mapped file that outgrows its disk kills the process
            raise InputError(f"{what}: they need {size / 1e9:.1f} GB. Free some space, or set CL_LIGHTNING_CACHE.")
        with tempfile.TemporaryFile(dir=folder) as file:
            return torch.from_numpy(np.memmap(file, np.float32, "w+", shape=(rows, width)))
