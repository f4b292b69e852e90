"""All that the deep head keeps of its images: their first and second moments."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from cl_lightning.kernels.matmul import linear

PANEL = 256


def leading_scatter(rows: Tensor, rank: int) -> Tensor:
    """Return up to `rank` mixtures U of `rows`, so that UᵀU holds most of their scatter, and nowhere more than it.

    Each column counts alike, whatever its scale.
    """
    variance = rows.square().mean(0)
    even = rows / (variance + 0.1 * variance.mean() + 1e-20).sqrt()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        mixtures = torch.svd_lowrank(even, min(rank + 16, *rows.shape))[0][:, :rank]
    return mixtures.T @ rows


@dataclass
class Moments:
    """Each class's count, mean and leading scatter, and the sum of all classes' whole scatter about their means.

    `panels` are that sum's rows, `PANEL` at a time and up to the diagonal, which halves its size and its cost.
    """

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
                old, shift = self.counts[label], mean - self.means[label]
                spread = torch.cat([spread, (old * count / (old + count)) ** 0.5 * shift[None]])
                stacked = torch.cat([self.factors[label].float(), spread])
                count, mean = old + count, self.means[label] + count / (old + count) * shift
            self._add_scatter(spread)
            place, factor = slice(label, label + 1), leading_scatter(stacked, rank).half()
            self.counts[place], self.means[place], self.factors[place] = [count], [mean], [factor]

    def _add_scatter(self, rows: Tensor) -> None:
        stops = [min(start + PANEL, rows.shape[1]) for start in range(0, rows.shape[1], PANEL)]
        self.panels = self.panels or [torch.zeros((stop - 1) % PANEL + 1, stop) for stop in stops]
        columns = rows.T.contiguous()
        for panel, stop in zip(self.panels, stops, strict=True):
            panel += linear(columns[stop - len(panel) : stop], columns[:stop])

    def scatter(self) -> Tensor:
        """Return the classes' summed scatter, as a new matrix."""
        whole = torch.empty(width := self.panels[-1].shape[1], width)
        for panel in self.panels:
            stop = panel.shape[1]
            whole[stop - len(panel) : stop, :stop], whole[:stop, stop - len(panel) : stop] = panel, panel.T
        return whole

    def times(self, x: Tensor) -> Tensor:
        """Return `scatter() @ x`."""
        product = torch.zeros_like(x)
        for panel in self.panels:
            start, stop = panel.shape[1] - len(panel), panel.shape[1]
            product[start:stop] += linear(panel, x[:stop].T)
            product[:start] += linear(panel[:, :start].T, x[start:stop].T)
        return product

    def in_order(self, labels: list[int]) -> "Moments":
        """Return the same moments, with the classes numbered in this order."""
        counts, means, factors = ([each[label] for label in labels] for each in (self.counts, self.means, self.factors))
        return Moments(counts, means, factors, self.panels)  # type: ignore[arg-type]
