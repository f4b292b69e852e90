"""Groups near-identical images into scenes: the frames of a burst, and resized or recompressed copies.

The coarse layout of each thumbnail proposes a few neighbours. A neighbour is the same scene if the two thumbnails' fine
detail agrees once they are aligned. docs/duplicates.md has the measured error rates.
"""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from cl_lightning.tasks.samples import places_in_class

SIDE, BORDER = 32, 2  # of a thumbnail, and what a shift may move out of it
FREQUENCIES = 8  # of the layout, along each axis
NEIGHBOURS, LEAST_LIKENESS = 3, 0.6  # of an image's candidates, by the cosine of their layouts
MOST_MISMATCH = 0.06  # of one scene's detail
RIVALS = 4096  # the images among which those of other classes are compared with a pair
RIVAL_RANK = 4  # of the one that counts. The few that are nearer may be mislabelled copies.
RIVAL_FACTOR = 3  # by which it must mismatch more than the pair does
LEAF, TREES = 2048, 8  # images that are compared all with all, and how often a larger class is dealt into such leaves
AT_ONCE = 256

_PLACES = torch.arange(SIDE) + 0.5
_GRID = torch.stack([*torch.meshgrid([2 * _PLACES / SIDE - 1] * 2, indexing="xy"), torch.ones(SIDE, SIDE)], dim=2)


def thumbnail(picture: Image.Image) -> np.ndarray:
    return np.asarray(picture.convert("L").resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def layouts(thumbnails: Tensor) -> Tensor:
    """Return the low frequencies as unit vectors, weighted so that the lowest do not dominate. A blank image has 0."""
    k = torch.arange(FREQUENCIES, dtype=torch.float32)
    cosines, weights = torch.cos(k[:, None] * _PLACES * torch.pi / SIDE), torch.hypot(k[:, None], k).sqrt()
    cosines[0] /= 2**0.5
    parts = (cosines @ part.float() @ cosines.T * weights for part in thumbnails.split(AT_ONCE))
    return F.normalize(torch.cat([*parts]).flatten(1), eps=SIDE)


def _band(images: Tensor, finest: float, coarsest: float) -> Tensor:
    """The difference of two Gaussian blurs."""
    fine, coarse = (((_PLACES[:, None] - _PLACES) / width).square().div(-2).softmax(1) for width in (finest, coarsest))
    return fine @ images @ fine.T - coarse @ images @ coarse.T


def _inner(images: Tensor) -> Tensor:
    return images[..., BORDER:-BORDER, BORDER:-BORDER].flatten(-2)


def _unit(images: Tensor) -> Tensor:
    inner = _inner(images)
    return F.normalize(inner - inner.mean(1, keepdim=True), eps=1)


def _warped(images: Tensor, maps: Tensor) -> Tensor:
    grid = torch.einsum("hwk,njk->nhwj", _GRID, maps)
    return F.grid_sample(images[:, None], grid, padding_mode="border", align_corners=False)[:, 0]


def mismatch(first: Tensor, second: Tensor) -> Tensor:
    """Return 1 − the correlation of each pair's detail, after a small affine map that Lucas and Kanade's steps find."""
    first, second = first.float(), second.float()
    target, moving = _band(first, 1, 5), _band(second, 1, 5)
    target /= _inner(target).norm(dim=1).clamp(min=1)[:, None, None]
    slopes = torch.gradient(target, spacing=2 / SIDE, dim=(2, 1))
    jacobian = _inner(torch.stack([slope * _GRID[..., k] for slope in slopes for k in range(3)], dim=1))
    inverse = torch.linalg.inv(jacobian @ jacobian.mT + 0.05 * torch.eye(6)) @ jacobian  # `solve` is far slower
    maps, wanted = torch.eye(2, 3).repeat(len(first), 1, 1), _unit(_band(first, 1, 5))
    for _ in range(4):
        maps -= (inverse @ (_unit(_warped(moving, maps)) - wanted)[..., None]).view(-1, 2, 3)
    return 1 - (_unit(_band(first, 0.6, 1.5)) * _unit(_band(_warped(second, maps), 0.6, 1.5))).sum(1)


def _leaves(vectors: Tensor, rows: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
    """Halve the rows along random directions, which seldom parts two that are alike."""
    if len(rows) <= LEAF:
        yield rows
        return
    first, second = vectors[rows[torch.randint(len(rows), (2,), generator=generator)]]
    for half in rows[(vectors[rows] @ (first - second)).argsort(stable=True)].chunk(2):
        yield from _leaves(vectors, half, generator)


def _candidates(vectors: Tensor, rows: Tensor, scenes: Tensor) -> Tensor:
    """Return pairs of each row and its nearest neighbours that are not in its scene yet."""
    generator, found = torch.Generator().manual_seed(0), []
    for _ in range(1 if len(rows) <= LEAF else TREES):
        for leaf in _leaves(vectors, rows, generator):
            likeness = (vectors[leaf] @ vectors[leaf].T).masked_fill_(scenes[leaf, None] == scenes[leaf], 0)
            best, places = likeness.topk(min(NEIGHBOURS, len(leaf)))
            found.append((leaf[:, None] * len(vectors) + leaf[places])[best > LEAST_LIKENESS])
    codes = torch.cat(found).unique()
    first, second = codes // len(vectors), codes % len(vectors)
    likeness = torch.cat(
        [(vectors[a] * vectors[b]).sum(1) for a, b in zip(first.split(LEAF), second.split(LEAF), strict=True)]
    )
    is_near = places_in_class(first.unique(return_inverse=True)[1], -likeness) < NEIGHBOURS
    return torch.stack([first, second], dim=1)[is_near].sort(dim=1).values.unique(dim=0)


def _confirmed(pairs: Tensor, thumbnails: Tensor, vectors: Tensor, labels: Tensor) -> Tensor:
    """A fixed camera makes all images alike. Two are then one scene only if other classes' images are less alike."""
    own = mismatch(*thumbnails[pairs.T])
    pairs, own = pairs[own < MOST_MISMATCH], own[own < MOST_MISMATCH]
    if not len(pairs):
        return pairs
    first, sample = pairs[:, 0], torch.arange(0, len(labels), 1 + len(labels) // RIVALS)
    others = (vectors[first] @ vectors[sample].T).masked_fill_(labels[first, None] == labels[sample], 0)
    likeness, nearest = (each[:, -1] for each in others.topk(min(RIVAL_RANK, len(sample))))
    rival = mismatch(thumbnails[first], thumbnails[sample[nearest]])
    return pairs[(likeness < LEAST_LIKENESS) | (rival > RIVAL_FACTOR * own)]


def find_scenes(thumbnails: Tensor, labels: Tensor) -> Tensor:
    """Return a number for each image's scene. A scene has one class, and may be a chain of images, as a video is."""
    vectors, scenes = layouts(thumbnails), torch.arange(len(labels))
    rows = torch.arange(len(labels))
    while len(rows):  # a scene's images may have each other as all their neighbours, so those look again
        classes = rows[labels[rows].argsort(stable=True)].split(labels[rows].unique(return_counts=True)[1].tolist())
        pairs = torch.cat([_candidates(vectors, each, scenes) for each in classes])
        if not len(pairs):
            break
        links = scenes[torch.cat([_confirmed(each, thumbnails, vectors, labels) for each in pairs.split(AT_ONCE)])]
        graph = coo_array((np.ones(len(links)), links.T.numpy()), shape=(len(labels), len(labels)))
        merged = torch.from_numpy(connected_components(graph, directed=False)[1]).long()
        scenes = merged[scenes]
        rows = torch.isin(scenes, merged[links]).nonzero()[:, 0]
    return scenes
