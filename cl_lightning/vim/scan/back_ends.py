"""Chooses the scan's back end for a device, by trying each in turn."""

import logging
import os
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from subprocess import CalledProcessError
from textwrap import shorten
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from cl_lightning.utils.errors import InputError
from cl_lightning.vim.scan import plain

log = logging.getLogger(__name__)

Name = Literal["mamba-ssm", "triton", "numba", "plain"]
VARIABLE = "CL_LIGHTNING_SCAN"
KERNELS = {"cuda": ("mamba-ssm", "triton"), "cpu": ("numba",)}  # in order of preference. `plain` runs anywhere.
MODULES = {"mamba-ssm": "mamba", "triton": "cuda", "numba": "cpu", "plain": "plain"}
NOT_INSTALLED = "it is not installed"
TOLERANCE = 1e-2  # of the trial, relative to each result's largest value


class BackEnd(NamedTuple):
    name: str
    scan: Callable[..., Tensor]
    decay: Callable[..., Tensor]
    conv: Callable[..., Tensor]


PLAIN = BackEnd("plain", plain.scan, plain.decay, plain.conv)
_chosen: dict[str, BackEnd] = {}  # by the type of device


def _load(name: str, device: torch.device, training: bool) -> BackEnd:
    module = import_module(f"{__package__}.{MODULES[name]}")
    if name != "mamba-ssm":
        return BackEnd(name, module.scan, module.decay, module.conv)
    # mamba-ssm has only a scan. A prebuilt one also works on a machine where Triton cannot compile.
    rest = PLAIN if fault("triton", device, training) else _load("triton", device, training)
    return rest._replace(name=name, scan=partial(module.scan, rest.scan))


def _trial(back_end: BackEnd, device: torch.device, training: bool) -> list[Tensor]:
    """Return the results of a small problem. Prediction needs, and so compiles, neither the decay nor gradients."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 5, 32), (2, 5, 32), (32, 16), (2, 5, 16), (2, 5, 16), (32,), (32,), (32, 4)]
    inputs = [torch.randn(shape, generator=generator).to(device).requires_grad_(training) for shape in shapes]
    x, delta, log_A, B, C, D, bias, taps = inputs
    u, A = back_end.conv(x, taps, bias, False), -log_A.exp()
    results = [back_end.scan(u, delta, A, B, C, D, bias, False, True)]
    if training:
        results.append(back_end.decay(delta, A, True))
        results += torch.autograd.grad([each.sum() for each in results], inputs)
    return [each.detach().cpu() for each in results]


@cache
def fault(name: str, device: torch.device, training: bool = True) -> str | None:
    """Return why a back end does not work on this device, or None if it does."""
    if name == PLAIN.name:
        return None
    if name not in KERNELS.get(device.type, ()):
        return "it is for another kind of device"
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            found = _trial(_load(name, device, training), device, training)
            expected = _trial(PLAIN, torch.device("cpu"), training)
    except CalledProcessError:  # whose text is the compiler's long command line
        return "a build failed, and it needs a C compiler and Python.h"
    except Exception as error:  # a broken installation can raise anything
        if isinstance(error, ModuleNotFoundError) and error.name == name.replace("-", "_"):
            return NOT_INSTALLED
        return shorten(f"{type(error).__name__}: {error}", 200, placeholder=" ...").rstrip(".")
    is_close = all((a - b).abs().max() <= TOLERANCE * b.abs().max() for a, b in zip(found, expected, strict=True))
    return None if is_close else "its results are wrong"


def candidates(device: torch.device) -> list[str]:
    """Name the back ends for this kind of device, in order of preference."""
    return [*KERNELS.get(device.type, ()), PLAIN.name]


def choose(device: torch.device, name: str | None = None, training: bool = True) -> BackEnd:
    """Set the back end of this kind of device, until the next call, and name it in the log.

    That is `name`, or else the one in `$CL_LIGHTNING_SCAN`, or else the first that works. One that was asked for by
    name and does not work is an error.
    """
    source, name = ("--model.scan", name) if name else (f"${VARIABLE}", os.environ.get(VARIABLE))
    if name and name not in MODULES:
        raise InputError(f"{source} must be one of {', '.join(MODULES)}, not {name!r}.")
    if name and (reason := fault(name, device, training)):
        raise InputError(
            f"{source} asks for {name}, which cannot run on {device.type} ({reason}). "
            "Without that setting, the first back end that works is used."
        )
    order = [name] if name else candidates(device)
    chosen = next(each for each in order if not fault(each, device, training))
    skipped = {each: fault(each, device, training) for each in order[: order.index(chosen)]}
    notes = "".join(f" Skipped {each} ({reason})." for each, reason in skipped.items())
    level = logging.WARNING if set(skipped.values()) - {NOT_INSTALLED} else logging.INFO
    log.log(level, "The scan's back end on %s is %s.%s", device.type, chosen, notes)
    _chosen[device.type] = _load(chosen, device, training)
    return _chosen[device.type]


def back_end_for(device: torch.device) -> BackEnd:
    """Return the back end that is set for this kind of device, and choose one if none is."""
    return _chosen.get(device.type) or choose(device)
