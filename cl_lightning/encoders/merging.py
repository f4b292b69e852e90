"""Token merging (arXiv 2210.09461): similar patch tokens become one, which counts for all of them in attention.

Unlike the paper, we cluster by density peaks and leave the first blocks alone. docs/encoder.md gives the reasons.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

EVERY = 2  # blocks, after which the tokens are halved again
LEAST_TOKENS = 16


def merging_blocks(first: int | None, depth: int) -> range:
    """Return the blocks that merge, counted from 0, where `first` counts from 1. In the last one, it would not pay.

    >>> list(merging_blocks(6, 12)), list(merging_blocks(None, 12))
    ([5, 7, 9], [])
    """
    return range(first - 1, depth - 1, EVERY) if first else range(0)


def can_halve(patches: int) -> bool:
    return math.ceil(patches / 2) >= LEAST_TOKENS


def clusters(tokens: Tensor, sizes: Tensor, count: int) -> Tensor:
    """Put `tokens` (images, n, width), which stand for `sizes` patches each, into `count` clusters, and return those.

    A token leads a cluster if it is large, and far from all tokens that outrank it. The larger of two outranks the
    other, or else the earlier. The rest join their nearest leader.
    """
    unit, places = F.normalize(tokens, dim=2), torch.arange(tokens.shape[1], device=tokens.device)
    distances, ranks = 1 - unit @ unit.mT, sizes - places / len(places)
    isolation = distances.masked_fill(ranks[:, None] <= ranks[:, :, None], 2).amin(2)
    leaders = (isolation * sizes).topk(count).indices.sort().values
    to_leaders = distances.gather(2, leaders[:, None].expand(-1, len(places), -1))
    return to_leaders.masked_fill(leaders[:, None] == places[:, None], -1).argmin(2)  # so no cluster is empty


class Merged(NamedTuple):
    """How the tokens of the residual stream stand for those of the image. The first `prefix` are never merged."""

    prefix: int
    sizes: Tensor | None = None  # (images, tokens now): for how many each one stands. With None, nothing is merged.
    places: Tensor | None = None  # (images, tokens at first): where each one is now

    @property
    def bias(self) -> Tensor | None:
        """What attention adds to the scores of each key."""
        return None if self.sizes is None else self.sizes.log()

    def halved(self, x: Tensor) -> tuple[Tensor, Merged]:
        """Replace the patch tokens by half as many. Each is its cluster's mean, at its members' mean length."""
        prefix, patches = self.prefix, x[:, self.prefix :].float()
        if not can_halve(patches.shape[1]):
            return x, self
        count = math.ceil(patches.shape[1] / 2)
        sizes = torch.ones_like(x[:, :, 0], dtype=torch.float32) if self.sizes is None else self.sizes
        joined, numbers = clusters(patches, sizes[:, prefix:], count), torch.arange(prefix + count, device=x.device)
        members = (joined[:, None] == numbers[:count, None]) * sizes[:, None, prefix:]
        new_sizes = members.sum(2)
        lengths = (members * patches.norm(dim=2)[:, None]).sum(2) / new_sizes
        means = F.normalize(members @ patches, dim=2) * lengths[:, :, None]
        moves = torch.cat([numbers[:prefix].expand(x.shape[0], -1), joined + prefix], dim=1)
        places = moves if self.places is None else moves.gather(1, self.places)
        merged = Merged(prefix, torch.cat([sizes[:, :prefix], new_sizes], dim=1), places)
        return torch.cat([x[:, :prefix], means.to(x.dtype)], dim=1), merged

    def restored(self, x: Tensor) -> Tensor:
        """Give each of the image's tokens the one that stands for it."""
        if self.places is None:
            return x
        return x[torch.arange(x.shape[0], device=x.device)[:, None], self.places]
