"""The selective scan against mambapy's parallel scan, forward and backward.

pip install mambapy; python benchmarks/scan.py [--device cuda]
"""

from functools import partial

import torch
from common import hardware, race
from jsonargparse import auto_cli
from tabulate import tabulate

from cl_lightning.vim.scan import mean_decay, selective_scan

SHAPES = {  # batch, L, E, N
    "cpu": [(4, 197, 768, 16), (8, 197, 384, 16), (64, 17, 128, 16), (1, 1025, 200, 8)],
    "cuda": [(128, 197, 768, 16), (64, 197, 384, 16), (256, 17, 128, 16), (4, 1025, 200, 8)],
}


def step(operation, tensors):
    y = operation(*tensors)
    return y, *torch.autograd.grad(y, tensors, torch.ones_like(y))


def inputs(shape, device):
    (batch, length, channels, states), normal = shape, partial(torch.randn, device=device)
    u, B, C = (normal(batch, length, width) for width in (channels, states, states))
    delta, A = normal(u.shape).sigmoid() / 10, -normal(channels, states).exp()
    return [x.requires_grad_() for x in (u, delta, A, B, C, normal(channels))]


def mambapy_scan(*tensors):
    from mambapy.mamba import MambaBlock  # which gpu_timings.py does without

    return MambaBlock.selective_scan(None, *tensors)


def difference(found, expected):
    """Return the largest difference between two lists of results, relative to each result's size."""
    return torch.stack([(a - b).abs().max() / b.abs().max() for a, b in zip(found, expected, strict=True)]).max().item()


def main(device: str = "cpu", rounds: int = 5):
    """Print median milliseconds, and the largest difference between the two."""
    rows = []
    for shape in SHAPES[device]:
        tensors = inputs(shape, device)
        contenders = {
            "theirs": partial(step, mambapy_scan, tensors),
            "ours": partial(step, selective_scan, tensors),
            "forward": partial(selective_scan, *tensors),
            "decay": partial(step, mean_decay, tensors[1:3]),
        }
        theirs, ours, *_ = (work() for work in contenders.values())
        error = difference(ours, theirs)
        ms = {name: 1000 * time for name, time in race(contenders, rounds).items()}
        rows.append([shape, ms["theirs"], ms["ours"], ms["theirs"] / ms["ours"], ms["forward"], ms["decay"], error])
    print(hardware(torch.device(device)))
    headers = ["Batch, L, E, N", "mambapy", "Ours", "×", "Ours, forward", "mean_decay", "Difference"]
    print(tabulate(rows, headers, floatfmt=("", ".1f", ".2f", ".1f", ".2f", ".2f", ".0e")))


if __name__ == "__main__":
    auto_cli(main)
