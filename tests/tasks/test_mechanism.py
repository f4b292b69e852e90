"""What mechanisms may do that none of the bundled ones does."""

from copy import deepcopy

import numpy as np
import pytest
import torch
import toys

from cl_lightning.callbacks import SparseLoss
from cl_lightning.tasks import Mechanism
from cl_lightning.utils.errors import InputError


def test_terms_of_one_name_add_up(features):
    class Constant(Mechanism):
        def loss(self, module, step):
            return {"sparse": 0.0}

    both, alone = toys.train(features, SparseLoss(1), Constant())[0], toys.train(features, SparseLoss(1))[0]
    assert both.losses["sparse"] == alone.losses["sparse"] > 0


@pytest.mark.parametrize("backbone", ["clip", "vim"])
def test_an_added_layer_learns(backbone, features):
    class Added(Mechanism):
        def on_build(self, module):
            module.added = torch.nn.Parameter(torch.ones(1))

        def loss(self, module, step):
            return {"added": module.added.square().sum()}

    assert (toys.train(features, Added())[0] if backbone == "clip" else toys.train_vim(Added())).added < 0.999


@pytest.mark.parametrize("make", [lambda module: deepcopy(module.fmm), lambda module: {"a": [np.float64(1)]}])
def test_state_that_could_not_be_loaded_is_refused_at_once(make, features):
    class Keeper(Mechanism):
        saved = ("old",)

        def on_task_start(self, module):
            self.old = make(module)

    with pytest.raises(InputError, match=r"Keeper.old(.a)? holds a (FeatureModulation|float64)"):
        toys.train(features, Keeper())


def test_two_of_one_class_are_refused(features, run):
    with pytest.raises(SystemExit, match="Two mechanisms are a SparseLoss"):
        toys.fit(features, run, "--mechanisms.again=cl_lightning.callbacks.SparseLoss")


@pytest.mark.parametrize("backbone", ["clip", "vim"])
def test_it_is_handed_the_current_tasks_training_images_alone(backbone, features):
    class Nosy(Mechanism):
        sizes = []

        def on_task_end(self, module):
            inputs, rows, labels = module.data.task_images()
            self.sizes.append(len(inputs[rows]))
            assert labels.unique().tolist() == module.task_labels
            with pytest.raises(IndexError):
                inputs[rows[-1:] + 1]
            assert not {"scored", "splits", "train"} & set(dir(module.data))

    toys.train(features, Nosy(), data={"class_order": 1}) if backbone == "clip" else toys.train_vim(Nosy())
    assert Nosy.sizes == ([40] * 3 if backbone == "clip" else [20, 20, 10])
