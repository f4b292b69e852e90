"""What finding duplicates adds to a cold run, and how often it errs.

python benchmarks/duplicates.py cost CLASS_FOLDERS [--images [10000,100000]]
python benchmarks/duplicates.py errors CLASS_FOLDERS
"""

import os
import random
import tempfile
from dataclasses import replace
from functools import partial
from io import BytesIO
from pathlib import Path

import numpy as np
import torch
from common import hardware, seconds
from jsonargparse import auto_cli
from PIL import Image, ImageEnhance
from tabulate import tabulate

from cl_lightning.data.checking import DRAFT_SIDE, check_each
from cl_lightning.data.duplicates import screen
from cl_lightning.data.images import decode
from cl_lightning.data.scenes import find_scenes, thumbnail
from cl_lightning.data.sources.folders import read_folders
from cl_lightning.encoders import Encoder
from cl_lightning.tasks.distributed import ALONE

ENCODED, COPIED = 256, 300


def cost(root: Path, images: tuple[int, ...] = (10_000, 100_000)):
    """Print seconds. Without the search, a run still hashes and checks each image. Encoding is extrapolated."""
    source, rows = read_folders(root), []
    os.environ["CL_LIGHTNING_CACHE"] = (scratch := tempfile.TemporaryDirectory()).name
    (encoder := Encoder()).tower(torch.device("cpu"))
    encoding = seconds(partial(encoder.encode_images, source.train.keyed().items[:ENCODED])) / ENCODED

    def run(samples, handling):
        found = screen(replace(source, train=samples), handling, False, torch.empty(0).long(), True, ALONE)[0]
        if handling == "keep":
            check_each(found.train.items, ALONE)

    for count in images:
        samples = source.train[:count]
        for title, labels in (("Its own", samples.labels), ("Two", samples.labels % 2)):
            os.environ["CL_LIGHTNING_CACHE"] = f"{scratch.name}/{count} {title}"
            without, cold, warm = (
                seconds(partial(run, replace(samples, labels=labels), x)) for x in ("keep", "scenes", "scenes")
            )
            whole = without + encoding * len(samples)
            rows.append([len(samples), title, whole, cold - without, 100 * (cold - without) / whole, warm])
    print(hardware(torch.device("cpu")))
    print(tabulate(rows, ["Images", "Classes", "Cold run", "Added", "Added, %", "Warm"], floatfmt=".1f"))


def as_jpeg(picture, quality=90):
    picture.save(file := BytesIO(), "JPEG", quality=quality)
    return decode(file.getvalue(), DRAFT_SIDE)


def frame(picture, most):
    """Imitate a hand-held camera: shift by up to `most` of a side, turn, zoom, and change the exposure."""
    x, y, zoom, turn = (random.uniform(-most, most) for _ in range(4))
    box = np.array([0.08 + x + zoom / 2, 0.08 + y + zoom / 2, 0.92 + x - zoom / 2, 0.92 + y - zoom / 2])
    moved = picture.rotate(50 * turn, Image.BILINEAR).resize(picture.size, box=tuple(box * (2 * picture.size)))
    return as_jpeg(ImageEnhance.Brightness(moved).enhance(random.uniform(0.85, 1.15)))


PAIRS = {
    "A quarter of the size": lambda x: (x, as_jpeg(x.resize((x.width // 4, x.height // 4)), 60)),
    "JPEG quality 20": lambda x: (x, as_jpeg(x, 20)),
    "A burst, moved by up to 2 %": lambda x: (frame(x, 0), frame(x, 0.02)),
    "A burst, moved by up to 5 %": lambda x: (frame(x, 0), frame(x, 0.05)),
}


def errors(root: Path):
    """Print how many images are grouped as they are, and how many pairs that are made among them are found."""
    random.seed(0)
    samples = read_folders(root).train
    thumbnails = torch.from_numpy(np.stack([thumbnail(image.open(DRAFT_SIDE)) for image in samples.items]))
    scenes = find_scenes(thumbnails, samples.labels)
    print(f"{(scenes.bincount()[scenes] > 1).sum()} of {len(scenes)} images share a scene.")
    rows = torch.tensor(random.sample(range(len(samples)), COPIED))
    for title, make in PAIRS.items():
        first, second = torch.from_numpy(
            np.array([[*map(thumbnail, make(x.open()))] for x in samples[rows].items])
        ).unbind(1)
        scenes = find_scenes(torch.cat([thumbnails.index_put([rows], first), second]), (samples + samples[rows]).labels)
        print(f"{title}: {(scenes[rows] == scenes[-COPIED:]).sum()} of {COPIED} pairs found.")


if __name__ == "__main__":
    auto_cli([cost, errors])
