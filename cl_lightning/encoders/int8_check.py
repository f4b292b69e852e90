"""Whether an encoder keeps its outputs in 8-bit integers."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from cl_lightning.encoders.tower import FEATURES, Tower

LEAST_COSINE = 0.997
CROPS = ((0, 0, 640, 427), (200, 100, 424, 324), (300, 150, 332, 182))  # the last is as blurred as an image of CIFAR


def int8_cosine(rounded: Tower, exact: Tower) -> float:
    """Return the mean cosine between two towers' outputs, on crops of the two photographs that scikit-learn ships.

    It is the lowest over the features and the patches' mean after each block.
    """
    from sklearn.datasets import load_sample_images  # takes a second

    images = (Image.fromarray(photo).crop(box) for photo in load_sample_images().images for box in CROPS)
    pixels = torch.from_numpy(np.stack([np.asarray(exact.resize(image)) for image in images])).permute(0, 3, 1, 2)
    outputs = [FEATURES, *(f"mean_{n + 1}" for n in range(exact.depth))]
    found, expected = rounded(pixels, outputs), exact(pixels, outputs)
    return torch.stack([F.cosine_similarity(found[name], expected[name]).mean() for name in outputs]).min().item()
