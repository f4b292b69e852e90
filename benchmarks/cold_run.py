"""A whole run from images with an empty cache, against encoding every batch in every epoch, as RAPF's code does.

python benchmarks/cold_run.py CIFAR100_IMAGES [--device cuda] [--whole true]
"""

import contextlib
import io
import os
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from common import hardware, seconds
from jsonargparse import auto_cli
from open_clip.transform import PreprocessCfg, image_transform_v2
from tabulate import tabulate

from cl_lightning.encoders.backends import HALF_TYPES, exact_backend
from cl_lightning.runs import verbs
from cl_lightning.runs.config import load
from cl_lightning.runs.experiment import Experiment


def step_seconds(experiment: Experiment, device: torch.device, autocast: bool, steps: int) -> tuple[float, float]:
    """Time a step that encodes its batch and half the prompts, and trains an adapter: its images, and the rest."""
    data, weights = experiment.datamodule, experiment.model.encoder.weights
    model, names = weights.load().to(device), data.scenario.classes
    transform = image_transform_v2(PreprocessCfg(**model.visual.preprocess_cfg), is_train=False)
    # The batch is decoded once, outside the timing: workers could hide that.
    images = torch.stack([transform(image.open()) for image in data.train.items[: data.batch_size]]).to(device)
    tokens = weights.tokenizer()(experiment.model.prompts(names[: len(names) // 2])).to(device)
    adapter = torch.nn.Linear(model.visual.output_dim, model.visual.output_dim, bias=False, device=device)
    optimizer = torch.optim.Adam(adapter.parameters())
    frozen = torch.autocast(device.type, torch.bfloat16, enabled=autocast)
    encode = frozen(model.encode_image)
    features = encode(images).float()

    def rest():
        logits = 100 * F.normalize(adapter(features)) @ frozen(model.encode_text)(tokens, normalize=True).float().T
        optimizer.zero_grad()
        F.cross_entropy(logits, logits.argmax(1)).backward()
        optimizer.step()

    return tuple(min(seconds(work) for _ in range(steps)) for work in (partial(encode, images), rest))


def main(
    root: Path,
    name: str = "cifar100_b0inc10.yaml",
    device: str = "cpu",
    pretrained: str = "openai",
    steps: int = 2,
    whole: bool = False,
    features: Path | None = None,
):
    """Extrapolate the peer from its fastest of a few steps.

    Args:
        whole: Time our whole run. Otherwise it is extrapolated too: from encoding a sample, and a run on `features`.
    """
    flags = [f"--data.root={root}", f"--trainer.accelerator={device}", f"--model.encoder.pretrained={pretrained}"]
    device = torch.device(device)
    experiment = Experiment("fit", load([name]), flags)
    (data := experiment.datamodule).setup("fit")
    module, scenario = experiment.model, data.scenario

    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        os.environ["CL_LIGHTNING_CACHE"] = scratch
        fit = partial(verbs.fit, load([name]), "")
        if whole:
            ours = seconds(partial(fit, [*flags, f"--run_dir={scratch}/run"]))
        else:
            ours = seconds(partial(fit, [*flags, f"--run_dir={scratch}/run", f"--data.root={features}"]))
            module.encoder.encode_images(data.scored.items[:32], device)
            sample = data.train.items[:256]
            rate = len(sample) / seconds(partial(module.encoder.encode_images, sample, device))
            ours += (len(data.train) + len(data.scored)) / rate

    batches = 0  # a task's epochs, one more pass for its Gaussians, and the test images so far
    for task in range(len(scenario)):
        labels = scenario.labels(task)
        train = int(((data.train.labels >= labels.start) & (data.train.labels < labels.stop)).sum())
        scored = int((data.scored.labels < labels.stop).sum())
        batches += (train * (module.epochs + task * module.extra_epochs + 1) + scored) / data.batch_size
    rows = [["cl-lightning" + ("" if whole else ", extrapolated"), ours, 1]]
    # Without hardware for it, bfloat16 is ten times slower than float32, and nobody would run it.
    for autocast in (False, True) if exact_backend(device) in HALF_TYPES else (False,):
        peer = batches * sum(step_seconds(experiment, device, autocast, steps))
        rows.append([f"every batch, {'bf16 autocast' if autocast else 'float32'}", peer, peer / ours])
    print(f"{hardware(device)}, {name}, {batches:,.0f} batches")
    print(tabulate(rows, ["", "Seconds", "× ours"], floatfmt=("", ",.0f", ".1f")))


if __name__ == "__main__":
    auto_cli(main)
