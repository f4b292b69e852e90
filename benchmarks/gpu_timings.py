"""The timings of `make gpu-check`, on random weights and generated images.

python benchmarks/gpu_timings.py {encoder,scan,vim} cuda

Each result is printed at once, as a measure, a tab and its value. On the CPU, the sizes are only for a rehearsal.
"""

import sys
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from common import race
from PIL import Image

from cl_lightning.vim.scan import back_ends, mean_decay, selective_scan

LEAST_COSINE = 0.99
MOST_DIFFERENCE = 1e-3
PICTURES = 128


def batch_for(device):
    """The paper's batch of Vim-small, if the GPU is a large one."""
    if device.type == "cpu":
        return 2
    return 128 if torch.cuda.get_device_properties(device).total_memory > 70 * 2**30 else 8


def write_pictures(folder, count):
    """Write JPEGs of ImageNet's usual size, with smooth shapes and some grain, and return their paths."""
    random, paths = np.random.default_rng(0), [folder / f"{number}.jpg" for number in range(count)]
    for path in paths:
        shapes = Image.fromarray(random.integers(230, size=(12, 16, 3), dtype=np.uint8)).resize((500, 375))
        grain = random.integers(25, size=(375, 500, 1), dtype=np.uint8)
        Image.fromarray(np.asarray(shapes).clip(0, 230) + grain).save(path, quality=90)
    return paths


def encoder(device):
    import open_clip
    from encoder import from_files, towers_alone
    from safetensors.torch import save_file

    from cl_lightning.encoders import Encoder

    model, count, repeats = ("ViT-S-32", 8, 1) if device.type == "cpu" else ("ViT-B-16-quickgelu", PICTURES, 32)
    with tempfile.TemporaryDirectory() as folder:
        save_file(open_clip.create_model(model).state_dict(), weights := f"{folder}/random.safetensors")
        clip, paths = Encoder(model, weights), write_pictures(Path(folder), count) * repeats
        batch, rows = from_files(clip, paths, device, rounds=2)
        for name, speed, _, _, cosine in rows:
            yield f"{model} on {len(paths):,} JPEGs: {name}", f"{speed:,.0f} images/s, lowest cosine {cosine:.4f}"
            if name.startswith("cl-lightning") and not cosine > LEAST_COSINE:
                raise SystemExit("Our features are not open_clip's.")
        for name, speed in towers_alone(clip, batch, device) if device.type == "cuda" else ():
            yield f"{model} without decoding: {name}", f"{speed:,.0f} images/s"


def scan(device):
    from scan import difference, inputs, mambapy_scan, step

    def milliseconds(operation, tensors):
        return f"{1000 * race({'': partial(step, operation, tensors)}, 5)['']:.2f} ms"

    tensors = inputs(shape := (batch_for(device), 197, 768, 16), device)
    back_ends.choose(device, "plain")
    expected = step(selective_scan, tensors)
    for name in back_ends.candidates(device):
        if reason := back_ends.fault(name, device):
            yield name, f"not timed: {reason}"
            continue
        back_ends.choose(device, name)
        error = difference(step(selective_scan, tensors), expected)
        agreement = "" if name == "plain" else f", within {error:.0e} of plain"
        yield f"Forward and backward at {shape}: {name}", milliseconds(selective_scan, tensors) + agreement
        if not error < MOST_DIFFERENCE:
            raise SystemExit(f"The results of {name} are not plain PyTorch's.")
        yield f"mean_decay, forward and backward: {name}", milliseconds(mean_decay, tensors[1:3])
    if find_spec("mambapy"):
        yield f"Forward and backward at {shape}: mambapy", milliseconds(mambapy_scan, tensors)
    else:
        yield "mambapy", f"not timed: {back_ends.NOT_INSTALLED}"


def vim(device):
    from vim_step import Training

    batch, width, size = batch_for(device), *((32, 32) if device.type == "cpu" else (384, 224))
    step = Training(device, batch, width, size).ours
    kinds = {"float32": step, "bf16": partial(step, in_bf16=True), "with Inf-SSM": partial(step, True, kind="trace")}
    kernels = [name for name in back_ends.KERNELS[device.type] if not back_ends.fault(name, device)]
    network = f"Width {width}, batch {batch}, {size} pixels"
    for name in kernels or ["plain"]:
        back_ends.choose(device, name)
        for kind, work in kinds.items():
            if device.type == "cuda":
                torch.cuda.reset_peak_memory_stats(device)
            if not work().isfinite():  # which also compiles the kernels
                raise SystemExit(f"The loss in {kind} on {name} is not finite.")
            seconds = race({kind: work}, 3)[kind]
            peak = f", {torch.cuda.max_memory_allocated(device) / 2**30:.1f} GiB" if device.type == "cuda" else ""
            yield f"{network}: {name}, {kind}", f"{seconds:.3f} s a step{peak}"


if __name__ == "__main__":
    torch.manual_seed(0)
    for row in {"encoder": encoder, "scan": scan, "vim": vim}[sys.argv[1]](torch.device(sys.argv[2])):
        print(*row, sep="\t", flush=True)
