"""Class statistics: the first and second moments that heads and mechanisms keep in place of images."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from cl_lightning.heads.linalg import eigen, main_range
from cl_lightning.kernels.matmul import linear

PANEL = 256


def merged_mean(count: int, mean: Tensor, other_count: int, other_mean: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean of two groups of rows, and the row whose outer product their joint scatter has beyond theirs."""
    total, shift = count + other_count, other_mean - mean
    return mean + other_count / total * shift, (count * other_count / total) ** 0.5 * shift[None]


def add_gram(panels: list[Tensor], rows: Tensor) -> None:
    """Add rowsᵀ rows to a symmetric matrix in place, or start one if there are no `panels` yet.

    Those are its rows, `PANEL` at a time and up to the diagonal, which halves its size and its cost.
    """
    stops = [min(start + PANEL, rows.shape[1]) for start in range(0, rows.shape[1], PANEL)]
    panels[:], columns = panels or [rows.new_zeros((n - 1) % PANEL + 1, n) for n in stops], rows.T.contiguous()
    for panel, stop in zip(panels, stops, strict=True):
        panel += linear(columns[stop - len(panel) : stop], columns[:stop])


def whole_gram(panels: list[Tensor]) -> Tensor:
    whole = panels[0].new_empty(width := panels[-1].shape[1], width)
    for panel in panels:
        stop = panel.shape[1]
        whole[stop - len(panel) : stop, :stop], whole[:stop, stop - len(panel) : stop] = panel, panel.T
    return whole


def leading_scatter(rows: Tensor, rank: int) -> Tensor:
    """Return up to `rank` mixtures U of `rows`, so that UᵀU holds most of their scatter, and nowhere more than it.

    Each column counts alike, whatever its scale.
    """
    variance = rows.square().mean(0)
    even = rows / (variance + 0.1 * variance.mean() + 1e-20).sqrt()
    span = main_range(lambda x: linear(even, linear(x.T, even.T)), rows, min(rank + 16, *rows.shape), passes=3)
    reduced = linear(span.T, even.T)
    return linear((span @ eigen(reduced @ reduced.T)[1][:, -rank:].flip(1)).T, rows.T)


@dataclass
class Moments:
    """Each class's count, mean and leading scatter, and the sum of all classes' whole scatter, as `panels`."""

    counts: list[int] = field(default_factory=list)
    means: list[Tensor] = field(default_factory=list)
    factors: list[Tensor] = field(default_factory=list)
    panels: list[Tensor] = field(default_factory=list)

    def add(self, classes: Iterable[tuple[int, Tensor]], rank: int) -> None:
        """Take in the rows of some classes, each with its label: a known one, or the next."""
        for label, rows in classes:
            count, mean = len(rows), rows.mean(0)
            stacked = spread = rows - mean
            if label < len(self.counts):
                mean, between = merged_mean(self.counts[label], self.means[label], count, mean)
                spread, count = torch.cat([spread, between]), self.counts[label] + count
                stacked = torch.cat([self.factors[label].float(), spread])
            add_gram(self.panels, spread)
            place, factor = slice(label, label + 1), leading_scatter(stacked, rank).half()
            self.counts[place], self.means[place], self.factors[place] = [count], [mean], [factor]

    def scatter(self) -> Tensor:
        """Return the classes' summed scatter, as a new matrix."""
        return whole_gram(self.panels)

    def times(self, x: Tensor) -> Tensor:
        """Return `scatter() @ x`."""
        product = torch.zeros_like(x)
        for panel in self.panels:
            start, stop = panel.shape[1] - len(panel), panel.shape[1]
            product[start:stop] += linear(panel, x[:stop].T)
            product[:start] += linear(panel[:, :start].T, x[start:stop].T)
        return product

    def to(self, device: torch.device) -> Moments:
        """Return the same moments on a device. Tensors that are there already are shared."""
        tensors = ([x.to(device) for x in each] for each in (self.means, self.factors, self.panels))
        return Moments([*self.counts], *tensors)

    def in_order(self, labels: list[int]) -> Moments:
        """Return the same moments, with the classes numbered in this order."""
        counts, means, factors = ([each[label] for label in labels] for each in (self.counts, self.means, self.factors))
        return Moments(counts, means, factors, self.panels)  # type: ignore[arg-type]
