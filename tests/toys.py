"""Small data sets and runs for the tests. The CLIP is tiny and random; the photographs are scikit-learn's two."""

import contextlib
import functools
import json
import os
import struct
import subprocess
import sys
import zlib
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import open_clip
import torch
import torch.nn.functional as F
import toy_encoders
from lightning import Trainer
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_sample_images
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cl_lightning.cli import main
from cl_lightning.clip import ClipModule
from cl_lightning.data import TaskDataModule
from cl_lightning.encoders import Encoder
from cl_lightning.finetune.augmentation import Augmentation
from cl_lightning.frozen import FrozenModule
from cl_lightning.monitoring.metrics import TaskMetrics
from cl_lightning.runs import config
from cl_lightning.tasks.loop import TRAINER_SETTINGS
from cl_lightning.utils.errors import InputError
from cl_lightning.vim import VimModule

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
WIDTH = 16
QUIET = TRAINER_SETTINGS | {"accelerator": "cpu", "logger": False}
QUIET |= dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
PLAIN = Augmentation(least_crop=1, flip=0, policy=None, erasing=0, mixup=0, cutmix=0, label_smoothing=0, scoring_crop=1)
# Inf-SSM's authors' protocol: every augmentation, and the best epoch by held-out images.
PROTOCOL = ["--data.selection_share=0.2", "--mechanisms.best_epoch=cl_lightning.callbacks.BestEpoch"]
PROTOCOL += [f"--model.augmentation.{x}" for x in ("least_crop=0.5", "policy=rand-m9", "erasing=0.5", "mixup=0.8")]
OPENAI = {"model": "ViT-B-16-quickgelu", "pretrained": "openai"}
VISION = {"image_size": 32, "layers": 3, "width": 32, "head_width": 16, "patch_size": 8}


class Trap:
    """Makes a folder called `sprung` if it is unpickled."""

    def __reduce__(self):
        return os.mkdir, ("sprung",)


def _base_of(name):
    """Return the first experiment that an overlay's mechanisms work on, or None for a config that names its data."""
    with contextlib.suppress(InputError):
        if config.load([name]).get("data"):
            return None
    for base in ("base/hdsd.yaml", "vim_digits.yaml"):
        with contextlib.suppress(InputError):
            settings = config.load([base, name])
            module = resolve_name(settings["model"]["class_path"])
            kinds = (resolve_name(each["class_path"]) for each in settings["mechanisms"].values() if each)
            if all(issubclass(module, kind.backbone()) for kind in kinds):
                return base
    raise AssertionError(f"{name} is no experiment, and works on none")


def settings_of(*names):
    return config.flatten(config.load(names))


def smaller(settings):
    """Return the flags that suit a method to toy data."""
    flags = {"mechanisms.hard_pairs.distance": 1.4} if "mechanisms.hard_pairs.class_path" in settings else {}
    return flags | (
        {"model.head.random_features": 300} if settings.get("model.head.class_path", "").endswith("RanPac") else {}
    )


def encoder_of(*names):
    return config.load(names)["model"]["init_args"].get("encoder")


# The test matrices take their methods and encoders from here, so a new config joins them by itself.
OVERLAYS = {name: base for name in config.bundled() if (base := _base_of(name))}
VIM_OVERLAYS = [name for name, base in OVERLAYS.items() if base == "vim_digits.yaml"]
ENCODER_OVERLAYS = [name for name, base in OVERLAYS.items() if encoder_of(base, name) != encoder_of(base)]
CLIP_OVERLAYS = [name for name in OVERLAYS if name not in (*VIM_OVERLAYS, *ENCODER_OVERLAYS)]


def encodes_texts(overlay):
    """Whether its head needs the encoder itself, so that toy features will not do."""
    head = settings_of(OVERLAYS[overlay], overlay).get("model.head.class_path")
    return bool(head) and resolve_name(head).needs_encoder


def _family(arguments):
    return type(Encoder(arguments["model"]).weights).__module__.rpartition(".")[2]


def distinct_overlays():
    """Leave out the overlays whose encoders become the same toys as those of another."""
    found = {}
    for name, base in OVERLAYS.items():
        arguments = encoder_of(base, name)["init_args"] if name in ENCODER_OVERLAYS else None
        found.setdefault(tuple(map(_family, arguments.get("encoders", [arguments]))) if arguments else name, name)
    return [*found.values()]


def write_clip(folder, quick_gelu=True, seed=0, preprocess=None, **vision):
    """Write a tiny open_clip repository, and return the name that opens it."""
    text = {"context_length": 32, "width": 16, "heads": 2, "layers": 1}
    config = {"embed_dim": WIDTH, "quick_gelu": quick_gelu, "vision_cfg": VISION | vision, "text_cfg": text}
    torch.manual_seed(seed)
    weights = open_clip.CLIP(**config).state_dict()
    for name, tensor in weights.items():  # so that no bias is zero and no gain is one
        if tensor.ndim == 1 and tensor.is_floating_point() and "running" not in name:
            tensor += 0.1 * torch.randn_like(tensor)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": preprocess or {}}))
    return f"local-dir:{folder}"


def on_toy_encoders(overlay, folder):
    """Return configs that run the deep head on an overlay's encoders. Each is a toy where its family has one."""
    writers = {"open_clip": write_clip, "timm": toy_encoders.write_timm}

    def toy(settings, place):
        arguments = settings.get("init_args", settings)
        if "encoders" in arguments:
            parts = [toy(part, place / str(index)) for index, part in enumerate(arguments["encoders"])]
            return settings | {"init_args": {"encoders": parts}}
        write = writers.get(_family(arguments))
        small = {"model": write(place), "image_size": None} if write else {}
        return {
            "class_path": "cl_lightning.encoders.Encoder",
            "init_args": arguments | small | {"precision": "float32"},
        }

    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / "toy.yaml").write_text(
        json.dumps({"model": {"encoder": toy(encoder_of("base/hdsd.yaml", overlay), folder)}})
    )
    return [overlay, str(path), "deep_head.yaml"]


@functools.cache
def _photographs():
    return load_sample_images().images


def photograph(seed, size=(48, 40)):
    """Return a crop of a real photograph, another for each seed."""
    random = np.random.default_rng(seed)
    pixels = _photographs()[seed % 2]
    top, left = random.integers(pixels.shape[0] - size[1]), random.integers(pixels.shape[1] - size[0])
    return Image.fromarray(pixels[top : top + size[1], left : left + size[0]])


def png_of(*chunks):
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def write_images(root, classes, count, suffix=".jpg", seed=0):
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            photograph(seed * 10**6 + label * 1000 + index).save(root / name / f"{index}{suffix}")
    return root


def write_features(folder, classes=6, train=20, test=10, noise=0.5, seed=0):
    """Write Gaussian blobs near their prompts' features. `train` and `test` are counts, for all classes or for each."""
    names = [f"class {label}" for label in range(classes)] if isinstance(classes, int) else classes
    generator = torch.Generator().manual_seed(seed)
    text = F.normalize(torch.randn(len(names), WIDTH, generator=generator))
    centres = 2 * text + 0.5 * torch.randn(len(names), WIDTH, generator=generator)
    metadata = OPENAI | {"classes": json.dumps(names), "prompts": json.dumps(ClipModule().prompts(names))}
    folder.mkdir(parents=True, exist_ok=True)
    for split, counts in (("train", train), ("test", test)):
        labels = torch.arange(len(names)).repeat_interleave(torch.tensor(counts))
        features = centres[labels] + noise * torch.randn(len(labels), WIDTH, generator=generator)
        save_file({"features": features, "labels": labels, "text": text}, folder / f"{split}.safetensors", metadata)
    return folder


def cut_features(source, folder, labels):
    """Write a features folder with only these consecutive classes of another."""
    folder.mkdir()
    for split in ("train.safetensors", "test.safetensors"):
        tensors, metadata = load_file(source / split), safe_open(source / split, "pt").metadata()
        rows = torch.isin(tensors["labels"], torch.tensor(labels))
        metadata["classes"] = json.dumps(json.loads(metadata["classes"])[labels.start : labels.stop])
        cut = {"features": tensors["features"][rows], "labels": tensors["labels"][rows] - labels.start}
        save_file(tensors | cut, folder / split, metadata)


def train(root, *callbacks, seed=0, increment=2, data=None, trainer=None, checkpoint=None, **model):
    """Fit from Python, and return the module and its metrics."""
    torch.manual_seed(seed)
    module, metrics = ClipModule(**{"epochs": 2, "lr": 0.01} | model), TaskMetrics()
    settings = QUIET | (trainer or {})
    datamodule = TaskDataModule(root, **{"increment": increment, "batch_size": 16} | (data or {}))
    Trainer(callbacks=[*callbacks, metrics], **settings).fit(module, datamodule=datamodule, ckpt_path=checkpoint)
    return module, metrics


def train_head(root, head, *callbacks, increment=2, data=None, **model):
    """Fit a head from Python, and return the module and its metrics."""
    torch.manual_seed(0)
    module, metrics = FrozenModule(head=head, **model), TaskMetrics()
    datamodule = TaskDataModule(root, **{"increment": increment} | (data or {}))
    Trainer(callbacks=[*callbacks, metrics], **QUIET).fit(module, datamodule=datamodule)
    return module, metrics


def fit_arguments(root, run, *flags, configs=()):
    """Return a command line that runs HDSD at toy size."""
    named = [part for name in ("base/hdsd.yaml", *configs) for part in ("--config", name)]
    toy = ["--data.increment=2", "--data.batch_size=16", "--trainer.accelerator=cpu"]
    toy += ["--model.epochs=3"] if "model.head.class_path" not in settings_of("base/hdsd.yaml", *configs) else []
    return [str(part) for part in ("fit", *named, "--data.root", root, "--run_dir", run, *toy, *flags)]


def fit(root, run, *flags, configs=()):
    main(fit_arguments(root, run, *flags, configs=configs))
    return results_of(Path(run))


def fit_folder(root, run, clip, *flags):
    given = [f"--data.root={root}", f"--run_dir={run}", f"--model.encoder.model={clip}", "--trainer.accelerator=cpu"]
    main(["fit", "--config", "folder.yaml", *given, *flags])
    return results_of(Path(run))


def vim_arguments(run, *flags, configs=()):
    """Return a command line that runs Vim at toy size, on three tasks of the digits."""
    named = [part for name in ("vim_digits.yaml", *configs) for part in ("--config", name)]
    toy = ["--data.increment=4", "--data.images_per_class=5", "--data.batch_size=9", "--trainer.accelerator=cpu"]
    toy += ["--model.width=8", "--model.depth=2", "--model.patch_size=4", "--model.states=4", "--model.epochs=2"]
    return [str(part) for part in ("fit", *named, "--run_dir", run, *toy, *flags)]


def fit_vim(run, *flags, configs=()):
    main(vim_arguments(run, *flags, configs=configs))
    return results_of(Path(run))


def train_vim(*callbacks, data=None, **model):
    """Fit a toy Vim on the digits from Python, with no augmentation unless asked, and return the module."""
    torch.manual_seed(0)
    toy = {"pretrained": None, "width": 8, "depth": 2, "patch_size": 4, "image_size": 8, "states": 4, "epochs": 2}
    module = VimModule(**toy | {"lr": 0.01, "warmup_epochs": 0, "augmentation": PLAIN} | model)
    sizes = {"increment": 4, "images_per_class": 5, "batch_size": 9}
    datamodule = TaskDataModule(**{"benchmark": "digits"} | sizes | (data or {}))
    Trainer(callbacks=[*callbacks, TaskMetrics()], **QUIET).fit(module, datamodule=datamodule)
    return module


def python(*arguments, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment)


def results_of(run):
    return json.loads((run / "results.json").read_text())


def curves(run):
    """Return the steps and values of each of TensorBoard's scalars but the speed, which no run repeats."""
    events = EventAccumulator(str(run)).Reload()
    tags = set(events.Tags()["scalars"]) - {"speed/images_per_second"}
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in tags}


def weights_of(run):
    return torch.load(run / "last.ckpt", map_location="cpu", weights_only=True)["state_dict"]
