"""Products of unsigned and signed bytes. Both ways give the same sums, to the last bit."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba.core.registry import cpu_target
from torch import Tensor

from cl_lightning.kernels.matmul import byte_product, pack_bytes
from cl_lightning.kernels.simd import LANES, aligned, serial
from cl_lightning.kernels.tiles import IS_AVX512, add_quads, tile

ROWS, VECTORS = 6, 4  # of a tile
COLUMNS = VECTORS * LANES
_multiply_tile = tile(ROWS, VECTORS, add_quads)


class OnednnProduct:
    """x ↦ x Wᵀ in float32, by PyTorch, which uses AMX where there is that."""

    def __init__(self, weight: Tensor) -> None:
        self.packed, self.ones, self.zeros = pack_bytes(weight), torch.ones(len(weight)), torch.zeros(len(weight))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return byte_product(torch.from_numpy(x), self.packed, self.ones, self.zeros).numpy()


@serial
def _multiply(x: Any, panels: Any, out: Any) -> None:
    for panel in range(len(panels)):
        for first in range(0, len(x), ROWS):
            _multiply_tile(x, first, panels, panel, out)


class TiledProduct:
    """The same by AVX-512 VNNI. On one image's tokens it beats PyTorch's, which is slow to start each call.

    x must have whole tiles of rows.
    """

    def __init__(self, weight: Tensor) -> None:
        quads = F.pad(weight, (0, 0, 0, -len(weight) % COLUMNS)).view(torch.int32)
        self.panels = quads.unflatten(0, (-1, COLUMNS)).mT.contiguous().numpy()

    def __call__(self, x: np.ndarray) -> np.ndarray:
        assert len(x) % ROWS == 0
        _multiply(x.view(np.int32), self.panels, out := aligned(len(x), len(self.panels) * COLUMNS))
        return out


def fastest_product() -> type[OnednnProduct | TiledProduct]:
    features = cpu_target.target_context.codegen().magic_tuple()[2].split(",")  # for which numba compiles
    return TiledProduct if IS_AVX512 and "+avx512vnni" in features and "+amx-int8" not in features else OnednnProduct
