"""A whole Vim training step against the same network on mambapy's scan, and what Inf-SSM adds to it.

pip install mambapy; python benchmarks/vim_step.py {mambapy,inf_ssm} [--device cuda]
"""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from functools import partial
from typing import Literal
from unittest.mock import patch

import torch
import torch.nn.functional as F
from common import hardware, race
from jsonargparse import auto_cli
from scan import mambapy_scan
from tabulate import tabulate

from cl_lightning.callbacks.vim.inf_ssm import subspace_drift
from cl_lightning.vim import Vim, network
from cl_lightning.vim.observability import DISTANCES
from cl_lightning.vim.scan import plain
from cl_lightning.vim.systems import observe

SHAPES = {  # batch, width, image size
    "cpu": [(4, 192, 224), (16, 192, 96), (2, 384, 224)],
    "cuda": [(32, 192, 224), (128, 384, 224)],
}


def their_scan(u, delta, A, B, C, D, reverse, softplus, bias):
    u, delta, B, C = (x.flip(1) if reverse else x for x in (u, F.softplus(delta + bias), B, C))
    y = mambapy_scan(u, delta, A, B, C, D)
    return y.flip(1) if reverse else y


class Training:
    def __init__(self, device, batch, width, size):
        self.student = Vim(100, width, image_size=size).to(device)
        self.teacher = deepcopy(self.student).requires_grad_(False)
        self.optimizer = torch.optim.AdamW(self.student.parameters(), 1e-5, fused=True)
        self.images, self.labels = torch.randn(batch, 3, size, size).to(device), torch.arange(batch).to(device) % 100

    def ours(self, with_teacher=False, with_poles=False, kind=None, in_bf16=False):
        with torch.autocast(self.images.device.type, torch.bfloat16, enabled=in_bf16):
            output = self.student(self.images)
            loss = F.cross_entropy(output.logits, self.labels)
            if with_teacher:
                old = self.teacher(self.images).systems
            if with_poles:
                observe(old)
            if kind:
                loss = loss + subspace_drift(old, output.systems, kind).mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def theirs(self):
        with patch.multiple(network, selective_scan=their_scan, causal_conv=plain.conv):
            self.ours()


def peak_mib(which, device, shape):
    """The most that a new process holds, with PyTorch itself and both networks. On a GPU, its tensors."""
    step = getattr(Training(device, *shape), which)
    step(), step()
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def timed(contenders, rounds):
    race(contenders, 1)
    return list(race(contenders, rounds).values())


def against_mambapy(device, rounds):
    shapes = SHAPES[device][: 1 if device == "cuda" else None]  # the larger would not fit with mambapy
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        peaks = [[pool.submit(peak_mib, which, device, s).result() for which in ("theirs", "ours")] for s in shapes]
    for shape, (their_peak, our_peak) in zip(shapes, peaks, strict=True):
        training = Training(device, *shape)
        theirs, ours = timed({"theirs": training.theirs, "ours": training.ours}, rounds)
        times = {"mambapy, s": theirs, "Ours, s": ours, "×": theirs / ours}
        yield {"Batch, width, size": shape} | times | {"mambapy, MiB": their_peak, "Ours, MiB": our_peak}


def with_inf_ssm(device, rounds):
    for shape in SHAPES[device]:
        step = Training(device, *shape).ours
        bases = {"Step, s": step, "+ teacher": partial(step, True), "+ its poles": partial(step, True, True)}
        alone, teacher, poles, *losses = timed(bases | {k: partial(step, True, kind=k) for k in DISTANCES}, rounds)
        added = (f"{s:.2f} (+{s / teacher - 1:.0%}, +{s / poles - 1:.0%})" for s in losses)
        times = dict(zip(bases, (alone, teacher, poles), strict=True))
        yield {"Batch, width, size": shape} | times | dict(zip(DISTANCES, added, strict=True))


def main(question: Literal["mambapy", "inf_ssm"], device: str = "cpu", rounds: int = 3):
    """Print medians. Inf-SSM's share is over a step with the teacher's pass, then over one with its poles too."""
    rows = list((against_mambapy if question == "mambapy" else with_inf_ssm)(device, rounds))
    print(hardware(torch.device(device)))
    print(tabulate(rows, "keys", floatfmt=".2f"))


if __name__ == "__main__":
    auto_cli(main)
