import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils import parameters_to_vector

from cl_lightning.callbacks import Ewc, Mas, Si
from cl_lightning.callbacks.finetune.ewc import merge_penalties, sampled_log_likelihood
from cl_lightning.tasks import Mechanism


class Tasks(Mechanism):
    """Keeps each task's features, its own logits and the head's bias, as that task ends."""

    def __init__(self):
        self.ends = []

    def on_task_end(self, module):
        inputs, rows, _ = module.data.task_images()
        features, logits, _ = module(inputs[rows])
        self.ends.append((features, logits[:, module.new_labels.start :], module.network.head.bias[module.new_labels]))


def part(module, vector, name):
    named = dict(module.network.named_parameters())
    return dict(zip(named, vector.split([x.numel() for x in named.values()]), strict=True))[name].view_as(named[name])


@given(st.integers(0, 99))
def test_a_merged_penalty_has_the_gradient_of_the_separate_ones(seed):
    torch.manual_seed(seed)
    importances, anchors, place = torch.randn(3, 20).relu(), torch.randn(3, 20), torch.randn(20)
    merged = torch.zeros(()), torch.zeros(())
    for penalty in zip(importances, anchors, strict=True):
        merged = merge_penalties(*merged, *penalty)
    torch.testing.assert_close(merged[0] * (place - merged[1]), (importances * (place - anchors)).sum(0))


def test_ewc_draws_classes_by_the_models_own_probabilities():
    p = torch.tensor([0.2, 0.5, 0.3])
    drawn = torch.stack([sampled_log_likelihood(p.log() + 4, (n + 0.5) / 100) for n in range(100)]).exp()
    torch.testing.assert_close(drawn, p.repeat_interleave(torch.tensor([20, 50, 30])))


def test_ewc_holds_each_tasks_bias_where_it_ended_by_the_fisher_information_of_its_softmax():
    data = {"increment": 5, "images_per_class": 80, "batch_size": 200}
    module = toys.train_vim(ewc := Ewc(0), tasks := Tasks(), data=data, weight_decay=0)
    expected = torch.cat([(logits.softmax(1) * (1 - logits.softmax(1))).mean(0) for _, logits, _ in tasks.ends])
    torch.testing.assert_close(part(module, ewc.importance, "head.bias"), expected, atol=0.04, rtol=0)
    torch.testing.assert_close(part(module, ewc.anchor, "head.bias"), torch.cat([bias for *_, bias in tasks.ends]))


def test_mas_adds_up_each_tasks_closed_form_for_the_head():
    module = toys.train_vim(mas := Mas(), tasks := Tasks())
    expected = torch.cat([2 * logits.abs().T @ features.abs() / len(logits) for features, logits, _ in tasks.ends])
    torch.testing.assert_close(part(module, mas.importance, "head.weight"), expected, atol=1e-4, rtol=1e-3)


def test_si_integrates_the_tasks_own_gradient_along_the_path():
    class Path(Mechanism):
        importance = 0

        def on_task_start(self, module):
            self.places, self.gradients = [], []

        def loss(self, module, step):
            parameters = list(module.network.parameters())
            own = module.cross_entropy(step.logits, step) / step.batch.share
            self.gradients.append(
                torch.cat([g.flatten() for g in torch.autograd.grad(own, parameters, retain_graph=True)])
            )
            self.places.append(parameters_to_vector(parameters).detach())
            return {}

        def on_task_end(self, module):
            places = torch.stack([*self.places, parameters_to_vector(module.network.parameters())])
            work = -(torch.stack(self.gradients) * places.diff(dim=0)).sum(0)
            self.importance += work.relu() / ((places[-1] - places[0]) ** 2 + 0.01)

    toys.train_vim(si := Si(5, damping=0.01), path := Path())
    torch.testing.assert_close(si.importance, path.importance, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(("kind", "factor"), [(Ewc, 0.5), (Mas, 1), (Si, 1)])
def test_the_penalty_is_zero_where_the_last_task_ended_and_quadratic_around_it(kind, factor):
    class Check(Mechanism):
        def on_task_start(self, module):
            self.start = parameters_to_vector(module.network.parameters()).detach()

        def loss(self, module, step):
            change = parameters_to_vector(module.network.parameters()) - self.start
            self.expected = factor * 3 * (penalty.importance * change**2).sum().item()
            return {}

    module = toys.train_vim(penalty := kind(3), check := Check(), data={"increment": 5})
    assert 0 < module.losses[kind.__name__.lower()].item() == pytest.approx(check.expected, rel=1e-4)
