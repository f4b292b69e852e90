"""How tasks map onto Lightning's loops. These fail if Lightning's internals change."""

import pytest
import torch
import toys
from lightning import Trainer
from safetensors.torch import load_file

from cl_lightning.tasks import Mechanism
from cl_lightning.utils.errors import InputError


class Diary(Mechanism):
    def __init__(self):
        self.events, self.rates, self.optimizers, self.trained, self.scored = [], [], [], {}, {}

    def on_task_start(self, module):
        self.events.append(f"start {module.task}")

    def on_epoch_begin(self, module):
        self.events.append(f"epoch {module.epoch}")
        self.optimizers.append(module.trainer.optimizers[0])
        self.rates.append(self.optimizers[-1].param_groups[0]["lr"])

    def on_train_batch_start(self, trainer, module, batch, index):
        self.trained.setdefault((module.task, module.epoch), []).append(batch)

    def on_task_end(self, module):
        self.events.append(f"end {module.task}")

    def on_validation_start(self, trainer, module):
        self.events.append(f"score {module.task}")

    def on_validation_batch_end(self, trainer, module, logits, batch, index):
        self.scored[module.task] = (batch.labels, logits)


def test_hooks_come_in_order_and_scoring_follows_each_task_end(features):
    toys.train(features, diary := Diary(), epochs=1, extra_epochs=1)
    assert diary.events == [
        *("start 0", "epoch 0", "end 0", "score 0"),
        *("start 1", "epoch 0", "epoch 1", "end 1", "score 1"),
        *("start 2", "epoch 0", "epoch 1", "epoch 2", "end 2", "score 2"),
    ]


def test_each_task_has_a_fresh_optimizer_and_schedule(features):
    toys.train(features, diary := Diary(), epochs=3, milestones=[1, 2], lr=0.1)
    assert diary.rates == pytest.approx([0.1, 0.01, 0.001] * 3)
    assert [diary.optimizers.index(optimizer) for optimizer in diary.optimizers] == [0, 0, 0, 3, 3, 3, 6, 6, 6]


def test_batches_hold_each_image_of_the_current_task_once_with_its_label(features):
    order = [4, 0, 5, 2, 1, 3]
    toys.train(features, diary := Diary(), data={"class_order": order, "base_classes": 3})
    stored = load_file(features / "train.safetensors")
    label_of = dict(zip(stored["features"][:, 0].tolist(), stored["labels"].tolist(), strict=True))
    assert list(diary.trained) == [(task, epoch) for task in range(3) for epoch in range(2)]
    for (task, _), batches in diary.trained.items():
        keys, labels = torch.cat([b.inputs[:, 0] for b in batches]).tolist(), torch.cat([b.labels for b in batches])
        classes = [order[:3], order[3:5], order[5:]][task]
        assert sorted(keys) == sorted(key for key, label in label_of.items() if label in classes)
        assert [order[label] for label in labels] == [label_of[key] for key in keys]
    assert not torch.equal(diary.trained[0, 0][0].inputs, diary.trained[0, 1][0].inputs)


def test_scoring_covers_the_seen_classes_and_no_later_one(features):
    toys.train(features, diary := Diary())
    for task, (labels, logits) in diary.scored.items():
        assert labels.bincount().tolist() == [10] * (2 * task + 2)
        assert logits.shape[1] == 2 * task + 2


def test_loss_terms_are_added_to_the_cross_entropy(features):
    class Constant(Mechanism):
        def loss(self, module, step):
            self.expected = torch.nn.functional.cross_entropy(step.logits, step.batch.labels).item() + 7
            return {"seven": torch.tensor(7.0)}

    module, _ = toys.train(features, constant := Constant())
    assert module.losses["total"].item() == pytest.approx(constant.expected)


class Poison(Mechanism):
    """Spoils one thing, once, in the second task."""

    def __init__(self, what):
        self.what = what

    def loss(self, module, step):
        is_due = self.what == "loss" and module.global_step == 6  # not the epoch's last step, and with no gradient
        return {"poison": torch.tensor(torch.nan if is_due else 0.0)}

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if self.what == "weight" and module.global_step == 8:  # the epoch's last step
            module.fmm.general.grad[0, 0] = torch.nan

    def on_task_end(self, module):
        if self.what == "logit" and module.task == 1:
            module.fmm.general[0, 0] = torch.nan


@pytest.mark.parametrize(("what", "epoch"), [("loss", 1), ("weight", 1), ("logit", 2)])
def test_a_number_that_is_not_finite_stops_the_run(features, what, epoch):
    with pytest.raises(InputError, match=f"{what} is nan in epoch {epoch} of task 2"):
        toys.train(features, Poison(what))


def test_the_internals_that_a_run_replaces_are_there():
    trainer = Trainer(devices=2, **toys.QUIET)
    assert callable(trainer._signal_connector.register_signal_handlers)
    assert callable(trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor)
    assert trainer.strategy._timeout.total_seconds() == 1800
