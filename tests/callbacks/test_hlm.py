from fractions import Fraction

import numpy as np
import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st

from cl_lightning.callbacks import GaussianReplay, Hlm
from cl_lightning.callbacks.clip.hlm import decompose, reconstruct, scale_of
from cl_lightning.tasks import Mechanism


class Watch(Mechanism):
    """Placed after the HLM, it records the components around each task, and what the FMM computed as it ended."""

    def __init__(self, hlm):
        self.hlm, self.states, self.trained, self.merged = hlm, [], {}, {}

    def on_build(self, module):
        self.states.append([(up.clone(), down.clone()) for up, down in self.hlm.components])

    def on_train_batch_end(self, trainer, module, *_):
        self.trained[module.task] = module.fmm(torch.eye(toys.WIDTH)).detach()

    def on_task_end(self, module):
        self.on_build(module)
        self.merged[module.task] = module.fmm(torch.eye(toys.WIDTH))


@given(st.lists(st.integers(1, 3), min_size=1, max_size=4), st.integers(0, 99))
def test_components_add_up_to_the_weight_and_are_orthogonal(ranks, seed):
    up, down = np.random.default_rng(seed).normal(size=(2, 12, sum(ranks)))
    parts = [(u @ d).numpy() for u, d in decompose(torch.tensor(up @ down.T), ranks)]
    np.testing.assert_allclose(sum(parts), up @ down.T, atol=1e-9)
    assert [np.linalg.matrix_rank(part) for part in parts] == ranks
    np.testing.assert_allclose(parts[0].T @ (sum(parts) - parts[0]), 0, atol=1e-9)


def test_equations_8_13_and_14_worked_by_hand():
    components = decompose(torch.diag(torch.tensor([2.0, 3.0, 0.0])), [1, 1])
    np.testing.assert_allclose(reconstruct(components, 10), np.diag([0.02, 0.3, 0]), atol=1e-12)
    np.testing.assert_allclose(reconstruct(components[:1], 10), np.diag([0, 0.3, 0]), atol=1e-12)
    assert scale_of(999, 10.0) == 0


def test_a_task_changes_its_own_component_and_no_other(features):
    hlm = Hlm()
    toys.train(features, hlm, watch := Watch(hlm))
    for task, (before, after) in enumerate(zip(watch.states, watch.states[1:], strict=False)):
        same = [all(map(torch.equal, old, new, strict=True)) for old, new in zip(before, after, strict=True)]
        assert same == [other != task for other in range(3)]


def test_the_component_has_its_own_learning_rate(features):
    hlm = Hlm()
    toys.train(features, hlm, watch := Watch(hlm), epochs=1, hierarchical_lr=0.25, data={"batch_size": 40})
    step = (watch.states[-1][2][1] - watch.states[0][2][1]).abs().max()
    assert step.item() == pytest.approx(0.25, rel=0.01)  # Adam's first step is its learning rate


@pytest.mark.parametrize("base", [1, 10])
def test_merging_keeps_the_function_that_was_trained(features, base):
    hlm = Hlm(base, classes_per_rank=1)
    toys.train(features, hlm, watch := Watch(hlm), data={"base_classes": 3})
    torch.testing.assert_close(watch.merged, watch.trained)


@pytest.mark.parametrize(("per_rank", "ranks"), [(None, [1, 1, 1]), (1, [3, 2, 1]), (2, [2, 1, 1])])
def test_rank_follows_the_size_of_the_task(features, per_rank, ranks):
    toys.train(features, hlm := Hlm(classes_per_rank=per_rank), data={"base_classes": 3})
    assert [int(torch.linalg.matrix_rank(up @ down, rtol=1e-6)) for up, down in hlm.components] == ranks


def test_a_hundred_tasks_at_base_ten_stay_finite_and_exact(tmp_path):
    hlm = Hlm(base=10, classes_per_rank=None)
    root = toys.write_features(tmp_path, classes=100, train=2, test=1)
    module, _ = toys.train(root, GaussianReplay(100), hlm, watch := Watch(hlm), increment=1, epochs=1)
    assert all(tensor.isfinite().all() for tensor in module.state_dict().values())
    assert all(1e-6 < (up @ down).norm() < 10 for up, down in hlm.components)
    assert all(
        map(torch.equal, hlm.components[99], watch.states[0][99], strict=True)
    )  # 10⁻¹⁰⁰ of a step moves no digit
    exact = sum(
        Fraction(up[2, 0].item()) * Fraction(down[0, 5].item()) / 10**i
        for i, (up, down) in enumerate(hlm.components, start=1)
    )
    assert reconstruct(hlm.components, 10)[2, 5].item() == pytest.approx(float(exact), rel=1e-13, abs=0)
    assert module.fmm.fixed[2, 5] == np.float32(exact / 2)
    only_last = [(0 * up, down) for up, down in hlm.components[:99]] + hlm.components[99:]
    torch.testing.assert_close(1e100 * reconstruct(only_last, 10), torch.mm(*hlm.components[99]).double())
