"""Ways to make a photograph square, by CLIP's accuracy on real ones.

python benchmarks/framing.py IMAGENET_SAMPLES CLOTHING/train

IMAGENET_SAMPLES has one photograph of each of ImageNet's 1,000 classes, named so that they sort by id.
"""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import open_clip
import torch
import torch.nn.functional as F
from jsonargparse import auto_cli
from PIL import ImageFilter, ImageOps
from tabulate import tabulate

from cl_lightning.clip import ClipModule
from cl_lightning.data.framing import MOST_STRETCH, whole
from cl_lightning.data.images import FileImage
from cl_lightning.data.pipeline import DecodedBatches, on_each_core
from cl_lightning.encoders import Encoder
from cl_lightning.heads import DeepHead, Task

SIDE, FOLDS = 224, 3


def in_left_third(picture):
    """The rest of the 3:1 frame is the same photograph, blurred beyond recognition."""
    wide = picture.resize((3 * SIDE, SIDE)).filter(ImageFilter.GaussianBlur(40))
    wide.paste(ImageOps.fit(picture, (SIDE, SIDE)))
    return wide


def strip(picture):
    return ImageOps.fit(picture, (3 * SIDE, SIDE))


@dataclass(frozen=True)
class Changed:
    image: FileImage
    change: object

    def open(self):
        return self.change(self.image.open())


def deep_head_accuracy(found, labels, text):
    widths, inputs = {name: x.shape[1] for name, x in found.items()}, torch.cat([*found.values()], dim=1)
    right = 0
    for fold in range(FOLDS):
        is_held, head = torch.arange(len(labels)) % FOLDS == fold, DeepHead()
        head.widths, rows = widths, (~is_held).nonzero()[:, 0]
        head.build(len(text), inputs.shape[1])
        head.fit(Task(inputs[rows], labels[rows], [f"{label:04}" for label in range(len(text))], rows, 100 * text, 0))
        right += (head(inputs[is_held]).argmax(1) == labels[is_held]).sum().item()
    return 100 * right / len(labels)


def main(imagenet: Path, folders: Path, images_per_class: int = 70):
    """Print accuracies in percent: zero-shot on ImageNet's, and the deep head's by cross-validation on `folders`."""
    encoder = Encoder()
    tower = encoder.tower(torch.device("cpu"))
    stretches = {"Stretch": math.inf, "Pad": 1, f"Stretch by {MOST_STRETCH} at most, and pad": MOST_STRETCH}
    ways = {"Centre crop": tower.resize}
    ways |= {name: partial(whole, size=(SIDE, SIDE), most_stretch=most) for name, most in stretches.items()}

    def encode(images, way):
        network = partial(tower, outputs=DeepHead().outputs(encoder.layers(tower.device)))
        batches = [each.outputs for each in on_each_core(network, DecodedBatches(images, tower.cpu_batch, way))]
        return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}

    def texts(names):
        return F.normalize(encoder.encode_texts([ClipModule().prompts([name])[0] for name in names]))

    def zero_shot(change, step, way):
        found = encode([Changed(image, change) for image in photos[::step]], way)["features"]
        return 100 * ((found @ text.T).argmax(1) == torch.arange(1000)[::step]).float().mean().item()

    photos, text = [FileImage(str(x)) for x in sorted(imagenet.glob("*.JPEG"))], texts(open_clip.IMAGENET_CLASSNAMES)
    classes = {each.name: sorted(each.iterdir())[:images_per_class] for each in sorted(folders.iterdir())}
    own = [FileImage(str(path)) for paths in classes.values() for path in paths]
    labels = torch.repeat_interleave(torch.tensor([len(paths) for paths in classes.values()]))
    columns = {
        "Left third of 3:1": partial(zero_shot, in_left_third, 3),
        "Cut to 3:1": partial(zero_shot, strip, 3),
        "ImageNet": partial(zero_shot, lambda picture: picture, 1),
        "Own folders": lambda way: deep_head_accuracy(encode(own, way), labels, texts(classes)),
    }
    table = {"": [*ways]}
    for title, measure in columns.items():
        table[title] = [*map(measure, ways.values())]
        print(tabulate(table, "keys", floatfmt=".1f"), end="\n\n", flush=True)


if __name__ == "__main__":
    auto_cli(main)
