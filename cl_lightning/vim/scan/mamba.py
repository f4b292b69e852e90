"""The back end of CUDA where stock mamba-ssm is installed. Only the scan is its."""

from mamba_ssm.ops.selective_scan_interface import selective_scan_fn
from torch import Tensor

from cl_lightning.vim.scan import cuda
from cl_lightning.vim.scan.cuda import conv, decay

__all__ = ["NAME", "conv", "decay", "scan"]
NAME = "mamba-ssm"
MOST_STATES = 256  # that its kernel takes


def scan(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, bias: Tensor, reverse: bool, softplus: bool
) -> Tensor:
    if A.shape[1] > MOST_STATES:
        return cuda.scan(u, delta, A, B, C, D, bias, reverse, softplus)
    u, delta, B, C = ((x.flip(1) if reverse else x).mT.to(u.dtype) for x in (u, delta, B, C))
    y = selective_scan_fn(u, delta, A.float(), B, C, D.float(), delta_bias=bias.float(), delta_softplus=softplus).mT
    return y.flip(1) if reverse else y
