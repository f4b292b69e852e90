import math
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
import toys
from hypothesis import given
from hypothesis import strategies as st

from cl_lightning.callbacks import Er, Lucir, Snapshot, XDer
from cl_lightning.callbacks.finetune.er import reservoir
from cl_lightning.callbacks.finetune.lucir import margin_ranking
from cl_lightning.callbacks.finetune.rehearsal import balanced
from cl_lightning.callbacks.finetune.xder import excess, implant, supervised_contrast
from cl_lightning.heads.herding import herd
from cl_lightning.tasks import Mechanism


@given(st.lists(st.integers(0, 4), min_size=1, max_size=30), st.integers(1, 35))
def test_a_balanced_memory_goes_round_the_classes(labels, size):
    turns = sorted(range(len(labels)), key=lambda row: labels[:row].count(labels[row]))
    assert balanced(torch.tensor(labels), size).tolist() == sorted(turns[:size])


def test_a_reservoir_keeps_every_image_equally_often():
    generator, kept = torch.Generator().manual_seed(0), torch.zeros(20)
    for _ in range(1500):
        memory, seen = torch.arange(0), 0
        for count in (3, 10, 7):
            old, new = reservoir(seen, count, 5, generator)
            memory, seen = torch.cat([memory[old], seen + new]), seen + count
        kept[memory] += 1
    assert kept.sum() == 5 * 1500
    assert (kept / 1500 - 0.25).abs().max() < 0.04


@given(st.integers(0, 99))
def test_herding_is_greedy_on_the_mean(seed):
    features, chosen = torch.randn(9, 3, generator=torch.Generator().manual_seed(seed)).double(), []
    for _ in range(9):
        misses = {row: features[[*chosen, row]].mean(0).dist(features.mean(0)) for row in set(range(9)) - set(chosen)}
        chosen.append(min(misses, key=misses.get))
    assert herd(features, 20).tolist() == chosen


def test_the_hinges_by_hand():
    cosines, labels = torch.tensor([[0.6, 0.9, 0.3, 0.0, 0.2], [0.0, 1.0, 0.1, 0.7, 0.2]]), torch.tensor([0, 1])
    assert margin_ranking(cosines, labels, range(2, 5), 2, 0.5).tolist() == pytest.approx([0.2 + 0.1, 0.2])
    assert excess(cosines, labels, range(2, 3), 0.5).tolist() == pytest.approx([0.8 + 0.1, 0.2])
    assert excess(cosines, labels, range(5), 0.5).tolist() == [0, 0]


def test_implanted_logits_stay_below_the_true_class():
    stored = torch.tensor([[4.0, 1, 0, 0], [1, 4, 0, 0], [-1, 0, 0, 0]])
    fresh = torch.tensor([[9.0, 9, 8, -4], [9, 9, 1, -4], [9, 9, -3, -2]])
    updated = implant(stored, fresh, torch.tensor([0, 1, 0]), slice(2, None), 0.5)
    assert updated.tolist() == [[4, 1, 2, -1], [1, 4, 1, -4], [-1, 0, -3, -2]]


def test_the_contrastive_loss_by_its_definition():
    vectors, labels, losses = torch.randn(6, 4), [0, 1, 0, 1, 1, 0], []
    for i in range(6):
        scores = {j: math.exp(F.cosine_similarity(vectors[i], vectors[j], dim=0) / 2) for j in range(6) if j != i}
        losses += [-math.log(scores[j] / sum(scores.values())) for j in scores if labels[j] == labels[i]]
    assert supervised_contrast(vectors, torch.tensor(labels), 2).item() == pytest.approx(sum(losses) / 12, rel=1e-5)


@pytest.mark.parametrize("kind", [Er, Lucir, XDer])
def test_the_memory_holds_its_size_of_training_images_with_their_labels(kind):
    module = toys.train_vim(Snapshot(), method := kind(size=20))
    train = module.datamodule.train
    label_of = {image.open().tobytes(): label for image, label in zip(train.items, train.labels.tolist(), strict=True)}
    assert [label_of.pop(image.numpy().tobytes()) for image in method.images] == method.labels.tolist()
    assert method.exemplars == 20
    assert kind is Er or method.labels.bincount().tolist() == [2] * 10


def test_large_exemplars_are_stored_no_larger_than_the_network_needs(tmp_path):
    root = toys.write_images(tmp_path / "photos", ["a", "b"], 3)
    toys.train_vim(er := Er(), data={"root": root, "benchmark": None, "increment": 1})
    assert {tuple(image.shape) for image in er.images} == {(8, 10, 3)}


class Steps(Mechanism):
    def __init__(self):
        self.steps, self.heads = [], []

    def loss(self, module, step):
        self.steps.append(step)
        return {}

    def on_task_end(self, module):
        self.heads.append(F.normalize(module.network.head.weight))


def test_er_adds_old_images_to_a_cross_entropy_over_all_seen_classes():
    module = toys.train_vim(Er(batch_size=6), steps := Steps())
    last = steps.steps[-1]
    assert (last.whole.labels < 8).tolist() == [False] + [True] * 6
    torch.testing.assert_close(module.losses["cross_entropy"], F.cross_entropy(last.output.logits, last.whole.labels))


def test_lucir_shows_each_exemplar_once_an_epoch_and_fixes_old_embeddings():
    toys.train_vim(Snapshot(), Lucir(size=16), steps := Steps())
    replayed = torch.cat([step.whole.labels[len(step.batch.labels) :] for step in steps.steps[-2:]])
    assert replayed.bincount().tolist() == [2] * 8
    torch.testing.assert_close(steps.heads[0][:4], steps.heads[2][:4])


def test_lucirs_batches_at_most_double():
    toys.train_vim(Snapshot(), Lucir(), steps := Steps(), data={"base_classes": 9})
    assert len(steps.steps[-1].whole.labels) == 5 + 9


def test_lucirs_start_losses_and_exemplars_are_the_papers():
    class Paper(Mechanism):
        def unit_features(self, module, label):
            inputs, rows, labels = module.data.task_images()
            return F.normalize(module(inputs[rows[labels == label]]).features), rows[labels == label]

        def on_task_start(self, module):
            if module.task == 2:
                mean = self.unit_features(module, 9)[0].mean(0)
                assert F.cosine_similarity(module.network.head.weight[9], mean, dim=0) > 0.9999

        def loss(self, module, step):
            if module.task == 2:
                new, old = F.normalize(step.output.features), F.normalize(self.teacher(step.whole.inputs).features)
                cosines, count = new @ F.normalize(module.network.head.weight).T, len(step.batch.labels)
                own = cosines[range(len(new)), step.whole.labels][count:, None]
                self.expected = {
                    "less_forget": 3 * math.sqrt(8 / 2) * (1 - (new * old).sum(1)).mean(),
                    "margin_ranking": (0.5 - own + cosines[count:, 8:]).relu().sum(1).mean(),
                    "cross_entropy": F.cross_entropy(module.network.head.scale * cosines, step.whole.labels),
                }
            return {}

        def on_task_end(self, module):
            self.teacher = deepcopy(module.network)
            for label in module.new_labels:
                features, rows = self.unit_features(module, label)
                nearest = module.data.task_images().inputs.open(rows[(features @ features.mean(0)).argmax()])
                assert lucir.images[lucir.labels.tolist().index(label)].numpy().tobytes() == nearest.tobytes()

    module = toys.train_vim(Snapshot(), lucir := Lucir(size=16, weight=3), paper := Paper())
    torch.testing.assert_close({name: module.losses[name] for name in paper.expected}, paper.expected)


def test_xders_losses_and_updates_are_the_papers():
    class Paper(Mechanism):
        """With room for the whole memory in a step, and no augmentation, the draw does not matter."""

        def on_train_batch_start(self, trainer, module, batch, index):
            self.stored = xder.logits.clone()

        def loss(self, module, step):
            if module.task == 1:
                fresh = module.network(xder.dataset(module)[torch.arange(12)]).logits
                new = excess(module.network(step.batch.inputs).logits, step.batch.labels, range(4, 8), 0.3)
                self.expected = {
                    "logit_replay": 0.3 * (fresh - self.stored).square().mean(),
                    "label_replay": 0.8 * F.cross_entropy(fresh[:, :4], xder.labels),
                    "constraint": 2 * (new.mean() + excess(fresh, xder.labels, range(4, 8), 0.3).mean()),
                }
                torch.testing.assert_close(xder.logits, implant(self.stored, fresh, xder.labels, slice(4, 10), 0.85))
            return {}

        def on_task_end(self, module):
            assert ("preparation" in module.losses) == (module.task < 2)
            if module.task == 1:
                torch.testing.assert_close({name: module.losses[name] for name in self.expected}, self.expected)

    toys.train_vim(xder := XDer(size=12, constraint=2), Paper())
    ceiling = (0.85 * xder.logits.gather(1, xder.labels[:, None])).relu() + 1e-6
    assert (xder.logits[:, 8:] <= ceiling)[xder.labels < 8].all()
    assert (xder.logits[:, :8] <= ceiling)[xder.labels >= 8].all()


def test_xder_trains_the_heads_of_later_tasks_on_two_different_views(monkeypatch):
    def contrast(vectors, labels, temperature):
        assert not torch.equal(*vectors.chunk(2))
        return supervised_contrast(vectors, labels, temperature)

    monkeypatch.setattr("cl_lightning.callbacks.finetune.xder.supervised_contrast", contrast)
    toys.train_vim(XDer(size=20, constraint=0), with_it := Steps())
    toys.train_vim(XDer(size=20, constraint=0, preparation=0), without := Steps())
    assert not with_it.heads[0][4:].allclose(without.heads[0][4:], atol=1e-3)
