"""The fine-tuning mechanisms on a network that is not Vim."""

from copy import deepcopy

import numpy as np
import pytest
import torch
import toys
from lightning import Trainer
from torch import nn
from torch.nn.utils import parameters_to_vector

from cl_lightning.callbacks import BestEpoch, Er, Ewc, Lucir, Mas, Si, Snapshot, XDer
from cl_lightning.data import TaskDataModule
from cl_lightning.finetune import FineTuneModule
from cl_lightning.tasks import Mechanism
from cl_lightning.utils.errors import InputError


class Cnn(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2))
        self.body.append(nn.Linear(8 * 6 * 6, 8))
        self.head = nn.Linear(8, classes)

    def forward(self, images):
        features = self.body(images)
        return features, self.head(features)


class CnnModule(FineTuneModule):
    pixel_mean, pixel_std = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)

    def build_network(self, classes):
        return Cnn(classes)


def train(*callbacks, kind=CnnModule, epochs=4, **data):
    """Fit two tasks of five digits."""
    torch.manual_seed(0)
    module = kind(8, toys.PLAIN, lr=0.01, lr_scale=1, warmup_epochs=0, weight_decay=0, epochs=epochs)
    datamodule = TaskDataModule(benchmark="digits", increment=5, images_per_class=10, batch_size=10, **data)
    Trainer(callbacks=list(callbacks), **toys.QUIET).fit(module, datamodule=datamodule)
    return module


class Ends(Mechanism):
    """Keeps the network in evaluation mode, and the task's images and labels, as each task ends."""

    def __init__(self):
        self.networks, self.images, self.labels = [], [], []

    def on_task_end(self, module):
        inputs, rows, labels = module.data.task_images()
        self.networks.append(deepcopy(module.network).eval())
        self.images.append(inputs[rows])
        self.labels.append(labels)

    def old_accuracy(self):
        """Of the last network, on the first task's training images."""
        return (self.networks[1](self.images[0])[1].argmax(1) == self.labels[0]).float().mean().item()

    def change(self):
        """The squared distance that the convolution moved in the second task."""
        return torch.sub(*(each.body[0].weight for each in self.networks)).square().sum().item()


@pytest.mark.parametrize("kind", [Ewc, Si, Mas])
def test_a_quadratic_penalty_holds_the_important_parameters(kind):
    train(free := Ends())
    train(kind(1e3), held := Ends())
    assert held.change() < free.change() / 10


@pytest.mark.parametrize("kind", [Er, Lucir, XDer])
def test_rehearsal_remembers_the_old_classes(kind):
    train(plain := Ends(), epochs=8)
    train(Snapshot(), kind(size=50), rehearsed := Ends(), epochs=8)
    assert rehearsed.old_accuracy() > plain.old_accuracy() + 0.1


@pytest.mark.parametrize("kind", [Ewc, Mas, Lucir, XDer])
def test_hooks_between_tasks_leave_batch_statistics_and_modes_as_they_were(kind):
    class Before(Ends):
        pass

    train(before := Before(), Snapshot(), kind(), after := Ends(), epochs=1)
    torch.testing.assert_close(*([each.state_dict() for each in ends.networks] for ends in (before, after)))
    first, second = (each.body[1].num_batches_tracked for each in after.networks)
    assert (first, second) == (5, 15 if kind is XDer else 10)  # X-DER's exemplars count, and its strong views do not


def test_importance_is_measured_without_dropout():
    train(mas := Mas(), ends := Ends(), epochs=1)
    logits = [ends.networks[task](ends.images[task])[1].chunk(2, dim=1)[task] for task in (0, 1)]
    torch.testing.assert_close(mas.importance[-10:], 2 * torch.cat([each.abs().mean(0) for each in logits]))


def test_the_old_model_runs_in_evaluation_mode():
    class Distil(Mechanism):
        def loss(self, module, step):
            if module.task:
                self.inputs, self.output = step.whole.inputs, module.needed(Snapshot, by=self).output(module, step)
            return {}

    train(Snapshot(), distil := Distil(), ends := Ends(), epochs=1)
    torch.testing.assert_close(distil.output, ends.networks[0](distil.inputs))


def test_the_best_epoch_comes_back_with_its_batch_statistics():
    class Epochs(Mechanism):
        def on_epoch_done(self, module):
            inputs, rows, labels = module.data.task_images(held_out=True)
            network = deepcopy(module.network).eval()
            logits = network(inputs[rows])[1][:, : module.new_labels.stop]
            epochs[module.task].append(((logits.argmax(1) == labels).sum(), network.state_dict()))

    epochs = [], []
    train(Epochs(), BestEpoch(), ends := Ends(), epochs=6, selection_share=0.2)
    best = [max(each, key=lambda epoch: epoch[0]) for each in epochs]
    assert best[0] is not epochs[0][-1]
    torch.testing.assert_close([each.state_dict() for each in ends.networks], [weights for _, weights in best])


def test_every_image_is_normalised_by_the_networks_own_mean_and_deviation():
    class Watched(CnnModule):
        def build_network(self, classes):
            network = Cnn(classes)
            network.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0]))
            return network

    batches = []
    module = train(xder := XDer(), kind=Watched, epochs=1)
    assert torch.cat(batches).aminmax() == (-1, 1)
    pixels = torch.from_numpy(np.stack(xder.images)).permute(0, 3, 1, 2)
    torch.testing.assert_close(xder.dataset(module)[torch.arange(len(pixels))], pixels / 127.5 - 1)


@pytest.mark.parametrize("kind", [Ewc, Si, Mas])
def test_frozen_and_unused_parameters_have_no_importance(kind):
    class Partly(CnnModule):
        def build_network(self, classes):
            network = Cnn(classes)
            network.body.requires_grad_(False)
            network.unused = nn.Linear(2, 2, bias=False)
            return network

    module = train(penalty := kind(), kind=Partly, epochs=1)
    of_head, unused = penalty.importance.split([len(parameters_to_vector(module.network.head.parameters())), 4])
    assert of_head.any()
    assert not unused.any()


@pytest.mark.parametrize("kind", [Lucir, XDer])
def test_a_method_that_needs_the_head_refuses_a_network_without_one(kind):
    class Headless(CnnModule):
        def build_network(self, classes):
            return nn.Linear(2, classes)

    with pytest.raises(InputError, match="needs a network whose `head`"):
        train(Snapshot(), kind(), kind=Headless)
