"""Every verb on small and large inputs, as a command and in a running program, from an empty feature cache.

python benchmarks/verbs.py TINY_IMAGENET/train FOLDER_OF_PHOTOGRAPHS
"""

import contextlib
import io
import os
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from common import hardware, race, seconds
from jsonargparse import auto_cli
from tabulate import tabulate

import cl_lightning
from cl_lightning import cli
from cl_lightning.inference.model import list_images

# What a user of open_clip writes, with no head on top and in the type that is fastest here.
PEER = """
import sys, open_clip, torch
from PIL import Image
model, transform = open_clip.create_model_from_pretrained("ViT-B-16-quickgelu", "openai")
dtype, paths = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32, sys.argv[1:]
visual = model.visual.to(dtype).eval()
with torch.inference_mode():
    for start in range(0, len(paths), 8):
        visual(torch.stack([transform(Image.open(path)) for path in paths[start : start + 8]]).to(dtype))
"""


def python(*arguments: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def command(line: str) -> None:
    python("-m", "cl_lightning", *shlex.split(line))


def in_process(line: str) -> None:
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())), contextlib.redirect_stderr(io.StringIO()):
        cli.main(shlex.split(line))


def link(classes: list[Path], folder: str, images: int) -> None:
    for source in classes:
        Path(folder, source.name).mkdir(parents=True)
        for image in sorted(source.rglob("*.JPEG"))[:images]:
            Path(folder, source.name, image.name).symlink_to(image)


def measure(classes: list[Path], photographs: list[str], rounds: int) -> list[list]:
    link(classes[:2], "two", 5)
    link(classes[2:12], "ten", 5)
    link(classes, "all", 5)
    cold = {"encode, 10 images": "--data.root=two --out=a", "encode, 1,000 images": "--data.root=all --out=b"}
    rows = [[name, seconds(partial(command, f"encode -c folder -c clip {flags}"))] for name, flags in cold.items()]
    jobs = {  # {} differs between the two ways to run it
        "fit, 2 classes": "fit -c folder -c clip --data.root=two --run_dir=two{}",
        "fit, 200 classes": "fit -c folder -c clip --data.root=all --run_dir=all{}",
        "fit, HDSD in 40 tasks": "fit -c base/hdsd --data.root=all --data.increment=5 --run_dir=forty{}",
        "test, that run": "test forty{}",
        "learn, 10 classes": "learn two{0} ten --run_dir=twelve{0}",
        "export": "export all{0} --out=model{0}",
        "export, ONNX": "export all{0} --out=onnx{0} --format=onnx",
        "report, 1 run": "report two{}",
        "report, 100 runs of 40 tasks as HTML": "report many --out=page{}.html",
        "configs": "configs",
    }
    in_process("fit -c folder -c clip --data.root=two --run_dir=imports")
    for name, line in jobs.items():
        for seed in range(100 * ("many" in line)):
            shutil.copytree("forty0", f"many/{seed}", ignore=shutil.ignore_patterns("*.ckpt", "events*"))
            results = Path(f"many/{seed}/results.json")
            results.write_text(results.read_text().replace('"seed": 0', f'"seed": {seed}'))
        rows.append([name, *(seconds(partial(way, line.format(n))) for n, way in enumerate((command, in_process)))])
    model = cl_lightning.load("all0")
    model.predict(photographs[0])
    for some in (photographs[:1], photographs):
        ways = [partial(command, f"predict all0 {shlex.join(some)}"), partial(model.predict, some)]
        times = race(dict(enumerate([*ways, partial(python, "-c", PEER, *some)])), rounds)
        rows.append([f"predict, {len(some)} of the photographs", *times.values()])
    return rows


def main(tiny_imagenet: Path, photographs: Path, images: int = 200, rounds: int = 3):
    """The classes have five images each. Only `encode` finds the cache empty."""
    classes, paths = sorted(tiny_imagenet.resolve().iterdir()), list_images(photographs.resolve())[:images]
    with TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["CL_LIGHTNING_CACHE"] = f"{scratch}/cache"
        rows = measure(classes, [*map(str, paths)], rounds)
    print(hardware(torch.device("cpu")))
    print(tabulate(rows, ["Seconds", "Command", "In Python", "open_clip's script"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    auto_cli(main)
