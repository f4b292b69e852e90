import json

import mpmath
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cl_lightning.vim.observability import DISTANCES, distance


def systems(*shape):
    return [0.462 * torch.rand(shape) if index % 2 == 0 else 2 * torch.rand(shape) - 1 for index in range(4)]


@mpmath.workdps(300)
def by_definition(a1, c1, a2, c2):
    def gram(first, second):
        first, second = (
            [[mpmath.mpf(v) for v in pair] for pair in torch.stack(s, 1).tolist()] for s in (first, second)
        )
        return mpmath.matrix([[c * d / (1 - a * b) for b, d in second] for a, c in first])

    def trace(matrix):
        return sum(matrix[i, i] for i in range(matrix.rows))

    g11, g12, g22 = gram((a1, c1), (a1, c1)), gram((a1, c1), (a2, c2)), gram((a2, c2), (a2, c2))
    return {
        "chordal": 2 * len(a1) - 2 * trace(g11**-1 * g12 * g22**-1 * g12.T),
        "trace": 1 - trace(g12 * g12.T) / (trace(g11) * trace(g22)),
        "cosine": 1 - trace(g12 * g12.T) / mpmath.sqrt(trace(g11 * g11) * trace(g22 * g22)),
    }


@given(st.integers(1, 8), st.integers(0, 99))
def test_distances_match_their_definitions_at_300_digits(states, seed):
    torch.manual_seed(seed)
    pair = systems(states)
    for kind, exact in by_definition(*pair).items():
        assert distance(*pair, kind).item() == pytest.approx(float(exact), rel=1e-3, abs=1e-9)


@pytest.mark.parametrize("states", [16, 40])
@pytest.mark.parametrize("low", [0, -0.49])
def test_chordal_holds_between_poles_that_are_far_apart(states, low):
    spread = torch.linspace(0, 0.1, states)
    pair = [low + spread, torch.ones(states), 0.49 - spread, torch.ones(states)]
    assert distance(*pair, "chordal").item() == pytest.approx(float(by_definition(*pair)["chordal"]), rel=1e-3)


@pytest.mark.parametrize("kind", DISTANCES)
def test_gradients_are_those_of_the_definitions(kind):
    pair, direction = [x.requires_grad_() for x in systems(5)], torch.randn(4, 5).double()
    grads = torch.stack(torch.autograd.grad(distance(*pair, kind), pair, materialize_grads=True))
    ahead, behind = (by_definition(*(torch.stack(pair).double() + h * direction))[kind] for h in (1e-7, -1e-7))
    assert (grads * direction).sum().item() == pytest.approx(float(ahead - behind) / 2e-7, rel=1e-3)


def test_the_reference_values(shared, device):
    for case in json.loads((shared / "reference" / "observability.json").read_text()):
        pair = [torch.tensor(case[key], device=device) for key in ("a1", "c1", "a2", "c2")]
        found = {kind: distance(*pair, kind).item() for kind in DISTANCES}
        assert found == pytest.approx({key: case[key] for key in found}, rel=2e-3, abs=1e-12), case["name"]


@pytest.mark.parametrize("kind", DISTANCES)
def test_a_batch_is_its_members_in_float32_under_autocast(kind):
    pair = systems(2, 3, 16)
    with torch.autocast("cpu", torch.bfloat16):
        batched = distance(*pair, kind)
    alone = [distance(*members, kind) for members in zip(*(x.flatten(0, 1) for x in pair), strict=True)]
    torch.testing.assert_close(batched, torch.stack(alone).view(2, 3))


@pytest.mark.parametrize("kind", DISTANCES)
@pytest.mark.parametrize("case", ["identical", "equal poles", "zero poles", "zero weights", "tiny weights"])
def test_gradients_are_finite(kind, case):
    a, c, _, _ = systems(16)
    a = {"equal poles": torch.full_like(a, 0.3), "zero poles": 0 * a}.get(case, a)
    c = {"zero weights": 0 * c, "tiny weights": 1e-20 * c}.get(case, c)
    student = [a.clone().requires_grad_(), c.clone().requires_grad_()]
    grads = torch.autograd.grad(distance(a, c, *student, kind), student, materialize_grads=True)
    assert torch.cat(grads).isfinite().all()
    if case == "identical" and kind != "trace":
        assert torch.cat(grads).abs().max() < 1e-5
