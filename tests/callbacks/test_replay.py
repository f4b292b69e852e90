import math

import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from cl_lightning.callbacks import CentreLoss, GaussianReplay, GfmFusion, HardPairs, Hlm, PriorCorrection, SparseLoss
from cl_lightning.callbacks.clip.gaussian_replay import replay_labels
from cl_lightning.callbacks.clip.prior_correction import log_prior
from cl_lightning.heads.gaussians import fit_gaussian
from cl_lightning.tasks import Mechanism


@given(st.integers(1, 40), st.integers(1, 300), st.integers(1, 20))
def test_replay_spreads_evenly_over_the_old_classes(classes, samples, run_length):
    labels = replay_labels(classes, samples, run_length, torch.Generator().manual_seed(0))
    counts = labels.bincount(minlength=classes)
    assert (len(labels), len(counts)) == (samples, classes)
    assert counts.max() - counts.min() <= run_length
    assert all(len(run.unique()) == 1 for run in labels.split(run_length))


def test_each_epoch_replays_fresh_samples_of_the_old_classes_only(features):
    class Recorded(GaussianReplay):
        def extra_samples(self, module, index):
            if (batch := super().extra_samples(module, index)) is not None:
                epochs.setdefault((module.task, module.epoch), []).append(batch)
            return batch

    epochs = {}
    toys.train(features, Recorded(samples=400, run_length=5))
    stored = load_file(features / "train.safetensors")
    assert list(epochs) == [(1, 0), (1, 1), (2, 0), (2, 1)]
    assert not torch.isin(epochs[1, 0][0].inputs[:, 0], epochs[1, 1][0].inputs[:, 0]).any()
    for (task, _), batches in epochs.items():
        inputs, labels = torch.cat([b.inputs for b in batches]), torch.cat([b.labels for b in batches])
        assert labels.bincount().tolist() == [200 // task] * (2 * task)
        assert labels.unique_consecutive(return_counts=True)[1].unique().tolist() == [5]
        for label in range(2 * task):
            real = stored["features"][stored["labels"] == label]
            torch.testing.assert_close(inputs[labels == label].mean(0), real.mean(0), atol=0.25, rtol=0)


@pytest.mark.parametrize("shrink", [False, True])
def test_each_class_keeps_the_gaussian_of_its_own_images(features, shrink):
    toys.train(features, replay := GaussianReplay(8, shrink=shrink))
    by_class = load_file(features / "train.safetensors")["features"].split(20)
    expected = [fit_gaussian(rows, shrink) for rows in by_class]
    torch.testing.assert_close(list(zip(replay.means, replay.factors, strict=True)), expected)


def test_replay_prevents_forgetting(features):
    settings = {"epochs": 8, "lr": 0.03}
    plain, replayed = toys.train(features, **settings)[1], toys.train(features, GaussianReplay(200), **settings)[1]
    assert replayed.summary()["fm"] < plain.summary()["fm"] / 3


def test_the_prior_worked_by_hand():
    assert log_prior(2, 100, torch.tensor([0, 3, 500])).tolist() == pytest.approx([math.log(n) for n in (50, 53, 500)])
    assert log_prior(1, 0, torch.tensor([0, 1])).tolist() == [-math.inf, 0]


def test_the_prior_enters_the_training_loss_but_not_the_scores(features):
    class Watch(Mechanism):
        def adjust_logits(self, module, logits):
            self.adjusted = logits
            return logits

        def loss(self, module, step):
            self.shift = (self.adjusted[0] - step.logits[0]).tolist()
            return {}

    module, metrics = toys.train(features, GaussianReplay(8), PriorCorrection(), watch := Watch())
    assert watch.shift == pytest.approx([math.log(n) for n in (2, 2, 2, 2, 20, 20)], abs=1e-4)
    test = load_file(features / "test.safetensors")
    right = module(test["features"])[1].argmax(1) == test["labels"]
    assert metrics.summary()["last"] == pytest.approx(100 * right.double().mean().item())


def all_mechanisms():
    return GaussianReplay(50), PriorCorrection(), GfmFusion(), Hlm(), SparseLoss(), CentreLoss(), HardPairs(1.4, 3)


def test_a_task_learns_nothing_from_later_images_or_names(features):
    def maps():
        class Watch(Mechanism):
            def on_task_end(self, module):
                found.append(module.fmm(torch.eye(toys.WIDTH)))

        found = []
        toys.train(features, *all_mechanisms(), Watch())
        return found

    before = maps()
    with safe_open(path := features / "train.safetensors", "pt") as file:
        metadata, tensors = file.metadata(), {name: x.clone() for name, x in load_file(path).items()}
    tensors["features"][tensors["labels"] >= 4] *= -1
    tensors["text"][4:] *= -1
    save_file(tensors, path, metadata)
    assert list(map(torch.equal, before, maps(), strict=True)) == [True, True, False]


def test_classes_with_one_or_two_images_are_learnt(tmp_path, device):
    root = toys.write_features(tmp_path, train=[1, 2, 40, 1, 2, 1], noise=0.1)
    _, metrics = toys.train(root, *all_mechanisms(), epochs=30, milestones=[], trainer={"accelerator": device.type})
    assert metrics.summary()["last"] > 90
