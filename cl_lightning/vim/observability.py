"""Distances between the observability subspaces of two diagonal state-space systems (Inf-SSM, arXiv 2505.18604).

A system is its poles `a` and its output weights `c`. With G₁₂[i, j] = c₁ᵢ c₂ⱼ / (1 − a₁ᵢ a₂ⱼ), the distances are
defined by these Gram matrices, but none is ever formed: at 16 states their condition number reaches 1e49. Each distance
is a function of the poles' power sums instead. The private functions take the states first, so that sums are over rows.
"""

from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

Kind = Literal["chordal", "trace", "cosine"]
DEFAULT_KIND: Kind = "cosine"
TERMS = 12  # of a series in a₁ᵢ a₂ⱼ, which leave an error of 1e-5 at most for |a| < 0.5
PHASE_TERMS = 16  # of the slower series in a
CPU_CHUNK = 2**16  # systems at a time, which stay in the last cache through a series


class _PowerSums(torch.autograd.Function):
    """Σᵢ wᵢ aᵢᵏ for k below `terms`. Its gradient comes by Horner's rule, so that no power is kept."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, w: Tensor, terms: int) -> Tensor:
        ctx.save_for_backward(a, w)
        sums, term = a.new_empty(terms, a.shape[1]), w.clone()
        for k, row in enumerate(sums):
            torch.sum(term.mul_(a) if k else term, 0, out=row)
        return sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        def polynomial(coefficients: Tensor) -> Tensor:
            value = torch.zeros_like(a)
            for coefficient in coefficients.unbind()[::-1]:
                torch.addcmul(coefficient, value, a, out=value)
            return value

        a, w = ctx.saved_tensors
        slope = polynomial((grad * _degrees(grad))[1:])
        return slope.mul_(w), polynomial(grad) if ctx.needs_input_grad[1] else None, None


def _degrees(sums: Tensor) -> Tensor:
    return torch.arange(len(sums), dtype=sums.dtype, device=sums.device)[:, None]


def _shares(x: Tensor) -> Tensor:
    return x / x.sum(0).clamp(min=1e-15)


def _cosine(a1: Tensor, c1: Tensor, a2: Tensor, c2: Tensor) -> Tensor:
    """‖G₁₂‖²_F is the dot product of the moments mₖ = √(k + 1) Σᵢ cᵢ² aᵢᵏ. Between unit ones, nothing cancels."""

    def unit_moments(a: Tensor, c: Tensor) -> Tensor:
        sums = _PowerSums.apply(a, _shares(c.square()), TERMS)
        moments = sums * (_degrees(sums) + 1).sqrt()
        return moments * moments.square().sum(0).clamp(min=1e-15).rsqrt()

    return (unit_moments(a1, c1) - unit_moments(a2, c2)).square().sum(0) / 2


def _trace(a1: Tensor, c1: Tensor, a2: Tensor, c2: Tensor) -> Tensor:
    """With weights wᵢ ∝ cᵢ² / (1 − aᵢ²) that add up to 1, it is Σᵢⱼ w₁ᵢ w₂ⱼ (a₁ᵢ − a₂ⱼ)² Σₖ (k + 1) (a₁ᵢ a₂ⱼ)ᵏ."""
    p, q = (_PowerSums.apply(a, _shares(c.square() / (1 - a.square())), TERMS + 2) for a, c in ((a1, c1), (a2, c2)))
    terms = p[2:] * q[:-2] - 2 * p[1:-1] * q[1:-1] + p[:-2] * q[2:]
    return (terms * (_degrees(terms) + 1)).sum(0)


@cache
@torch.inference_mode(False)
def _circle(states: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return what turns power sums into ψ on half the circle, and its odd and even functions into √(2k) φ̂ₖ."""
    points = 3 * states + 24  # φ has next to nothing above this frequency
    k = torch.arange(1, points, dtype=torch.float64)[:, None]
    angles = k * (torch.arange(points, dtype=torch.float64) + 0.5) * torch.pi / points
    sines, cosines, weights = angles.sin(), angles.cos(), (2 * k).sqrt() / points
    matrices = ((2 * sines / k)[:PHASE_TERMS].T, weights * sines, weights * cosines)
    return tuple(matrix.float().to(device) for matrix in matrices)  # type: ignore[return-value]


def _chordal(a1: Tensor, c1: Tensor, a2: Tensor, c2: Tensor) -> Tensor:
    """Σₖ |k| |φ̂ₖ|², where φ = exp(iψ) is the ratio of the systems' Blaschke products on the unit circle.

    A system's subspace is the model space of its Blaschke product, and two such projections differ by the Hankel
    operators of φ and its conjugate. The phase is ψ(θ) = 2 Σₖ sin(kθ) Σᵢ (a₁ᵢᵏ − a₂ᵢᵏ) / k.
    """
    to_phase, odd, even = _circle(len(a1), a1.device)
    phase = to_phase @ (_PowerSums.apply(a1, a1, PHASE_TERMS) - _PowerSums.apply(a2, a2, PHASE_TERMS))
    return (odd @ phase.sin()).square().sum(0) + (even @ (phase.cos() - 1)).square().sum(0)


DISTANCES = {"chordal": _chordal, "trace": _trace, "cosine": _cosine}


def distance(a1: Tensor, c1: Tensor, a2: Tensor, c2: Tensor, kind: Kind = DEFAULT_KIND) -> Tensor:
    """Return the distance between systems of shape (..., n) with |a| < 0.5, in float32. See docs/inf-ssm.md.

    >>> a, c = torch.tensor([0.1, 0.4]), torch.tensor([0.5, -0.3])
    >>> distance(a, c, a, c, kind="cosine").item()
    0.0
    """
    if kind not in DISTANCES:
        raise ValueError(f"The distance must be one of {', '.join(DISTANCES)}, not {kind!r}.")
    systems = torch.broadcast_tensors(a1, c1, a2, c2)
    with torch.autocast(a1.device.type, enabled=False):
        chunks = (x.reshape(-1, x.shape[-1]).split(CPU_CHUNK if x.is_cpu else 2**20) for x in systems)
        found = [DISTANCES[kind](*(x.T.float().contiguous() for x in chunk)) for chunk in zip(*chunks, strict=True)]
        return torch.cat(found).view(systems[0].shape[:-1])
