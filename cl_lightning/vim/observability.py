"""Distances between the observability subspaces of two diagonal state-space systems (Inf-SSM, arXiv 2505.18604).

A system is its poles `a` and its output weights `c`. With G₁₂[i, j] = c₁ᵢ c₂ⱼ / (1 − a₁ᵢ a₂ⱼ), the distances are
defined by these Gram matrices, but none is ever formed: at 16 states their condition number reaches 1e49.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Kind = Literal["chordal", "trace", "cosine"]
TERMS = 16  # of a series in a₁ᵢ a₂ⱼ, which reaches float32's precision for |a| < 0.5


def moments(a: Tensor, c: Tensor) -> Tensor:
    """Return mₖ = √(k + 1) Σᵢ cᵢ² aᵢᵏ, so that ‖G₁₂‖²_F = m₁ · m₂."""
    term, found = c.square(), []
    for k in range(TERMS):
        found.append((k + 1) ** 0.5 * term.sum(-1))
        term = term * a
    return torch.stack(found, dim=-1)


def _unit(c: Tensor) -> Tensor:
    """No distance sees the length of `c`, and a short one would underflow in its fourth power."""
    return F.normalize(c, dim=-1)


def _cosine(a1: Tensor, c1: Tensor, a2: Tensor, c2: Tensor) -> Tensor:
    first, second = (F.normalize(moments(a, _unit(c)), dim=-1) for a, c in ((a1, c1), (a2, c2)))
    return (first - second).square().sum(-1) / 2  # 1 − cos, without its cancellation


def _trace(a1: Tensor, c1: Tensor, a2: Tensor, c2: Tensor) -> Tensor:
    """1 − ‖G₁₂‖²_F / (tr G₁₁ tr G₂₂), as a sum of terms that are never negative.

    With weights wᵢ ∝ cᵢ² / (1 − aᵢ²) that add up to 1, it is Σᵢⱼ w₁ᵢ w₂ⱼ ((a₁ᵢ − a₂ⱼ) / (1 − a₁ᵢ a₂ⱼ))².
    """
    w1, w2 = (F.normalize(_unit(c).square() / (1 - a.square()), p=1, dim=-1) for a, c in ((a1, c1), (a2, c2)))
    rows = (
        weight * (w2 * ((pole - a2) / (1 - pole * a2)).square()).sum(-1)
        for weight, pole in zip(w1.unbind(-1), a1.split(1, dim=-1), strict=True)
    )
    return torch.stack(list(rows)).sum(0)


def _chordal(a1: Tensor, c1: Tensor, a2: Tensor, c2: Tensor) -> Tensor:
    """2‖∏ⱼ (I − a₂ⱼT)⁻¹ (T − a₂ⱼI)‖²_F, where T is the first system's shift in an orthonormal basis of its subspace."""
    n = a1.shape[-1]
    eye, s = torch.eye(n, device=a1.device), (1 - a1.square()).sqrt()
    rows, below = [], torch.zeros_like(a1)  # below[j] = sⱼ ∏_{j<k<i} (−a₁ₖ) for j < i
    for i in range(n):
        rows.append(s[..., i, None] * below + a1 * eye[i])
        below = s * eye[i] - a1[..., i, None] * below
    shift = torch.stack(rows, dim=-2)
    product = eye.expand_as(shift)
    for pole in a2[..., None, None].unbind(-3):
        product = torch.linalg.solve_triangular(eye - pole * shift, (shift - pole * eye) @ product, upper=False)
    return 2 * product.square().sum((-2, -1))


DISTANCES = {"chordal": _chordal, "trace": _trace, "cosine": _cosine}


def distance(a1: Tensor, c1: Tensor, a2: Tensor, c2: Tensor, kind: Kind) -> Tensor:
    """Return the distance between systems of shape (..., n) with |a| < 0.5, in float32. docs/vim.md has the kinds.

    >>> a, c = torch.tensor([0.1, 0.4]), torch.tensor([0.5, -0.3])
    >>> distance(a, c, a, c, kind="cosine").item()
    0.0
    """
    if kind not in DISTANCES:
        raise ValueError(f"The distance must be one of {', '.join(DISTANCES)}, not {kind!r}.")
    with torch.autocast(a1.device.type, enabled=False):
        return DISTANCES[kind](*torch.broadcast_tensors(a1.float(), c1.float(), a2.float(), c2.float()))
