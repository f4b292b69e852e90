from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
import toys

from cl_lightning.callbacks import BestEpoch, InfSsm, LwfAbc, Snapshot
from cl_lightning.finetune.augmentation import Augmentation
from cl_lightning.tasks import Mechanism
from cl_lightning.vim import Vim, VimModule
from cl_lightning.vim.systems import observe


class Witness(Mechanism):
    """Keeps its own copy of the old model, and both models' systems in the last step."""

    def on_task_end(self, module):
        self.teacher = deepcopy(module.network)

    def loss(self, module, step):
        if module.task:
            self.old, self.new = self.teacher(step.whole.inputs).systems, step.output.systems
            self.observed = [x.double() for systems in (self.old, self.new) for x in observe(systems)]
        return {}

    def change_of_b(self, systems):
        return F.mse_loss(*(torch.stack([each[index].B for index in systems]) for each in (self.old, self.new))).item()


@pytest.mark.parametrize(("blocks", "systems"), [(None, [0, 1, 2, 3]), ([1], [2, 3])])
def test_inf_ssm_is_the_mean_trace_distance_to_the_last_tasks_model_on_the_mixed_batch(blocks, systems):
    def gram(a1, c1, a2, c2):
        return c1[..., None] * c2[..., None, :] / (1 - a1[..., None] * a2[..., None, :])

    loss, witness = InfSsm(7, "trace", blocks, b_weight=3), Witness()
    module = toys.train_vim(Snapshot(), loss, witness, augmentation=Augmentation())
    a1, c1, a2, c2 = (x[systems] for x in witness.observed)
    traces = [gram(a, c, a, c).diagonal(dim1=-2, dim2=-1).sum(-1) for a, c in ((a1, c1), (a2, c2))]
    expected = 1 - gram(a1, c1, a2, c2).square().sum((-2, -1)) / (traces[0] * traces[1])
    assert module.losses["inf_ssm"].item() == pytest.approx(7 * expected.mean().item(), rel=1e-4)
    assert module.losses["inf_ssm_b"].item() == pytest.approx(3 * witness.change_of_b(systems), rel=1e-4)


def test_lwf_abc_is_three_mean_squared_changes():
    module = toys.train_vim(Snapshot(), LwfAbc(5), witness := Witness())
    a1, c1, a2, c2 = witness.observed
    expected = F.mse_loss(a1, a2).item() + F.mse_loss(c1, c2).item() + witness.change_of_b(range(4))
    assert module.losses["lwf_abc"].item() == pytest.approx(5 * expected, rel=1e-4)


@pytest.mark.parametrize("kind", ["cosine", "chordal"])
def test_a_heavier_weight_leaves_less_drift(kind):
    light, heavy = (toys.train_vim(Snapshot(), InfSsm(w, kind), epochs=10).losses["inf_ssm"] / w for w in (1e-6, 1e5))
    assert heavy < light / 5


def test_all_who_distil_share_one_pass_of_the_old_model(monkeypatch):
    forward, passes = Vim.forward, []
    monkeypatch.setattr(
        Vim, "forward", lambda n, *x, **k: passes.append(n.cls_token.requires_grad) or forward(n, *x, **k)
    )
    toys.train_vim(snapshot := Snapshot(), InfSsm(), LwfAbc())
    assert passes.count(False) == 2 * (3 + 2)  # epochs × the steps of the second and the third task
    assert not snapshot.weights


def test_a_task_ends_with_its_first_best_epoch_on_held_out_images(monkeypatch):
    class Epochs(Mechanism):
        def on_epoch_done(self, module):
            by_epoch.append(module.copy_weights())
            held, trained = module.data.task_images(held_out=True), module.data.task_images()
            assert (len(held.rows), len(trained.rows)) == (2 * len(module.new_labels), 3 * len(module.new_labels))
            assert not torch.isin(
                module.datamodule.splits.selection.ids, (module.datamodule.train + module.datamodule.scored).ids
            ).any()

        def on_task_end(self, module):
            by_task.append(module.copy_weights())

    def scripted(module, inputs, rows):
        logits = F.one_hot(module.data.task_images(held_out=True).labels, 10).float()
        logits[[[1, 3, 3], [4, 2, 1], [0, 1, 2]][module.task][module.epoch] :] *= -1
        return None, logits

    by_epoch, by_task = [], []
    monkeypatch.setattr(VimModule, "apply_to", scripted)
    toys.train_vim(Epochs(), BestEpoch(), epochs=3, data={"selection_share": 0.4})
    torch.testing.assert_close(by_task, [by_epoch[1], by_epoch[3], by_epoch[8]], rtol=0, atol=0)
