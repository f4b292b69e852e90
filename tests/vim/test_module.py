import math

import pytest
import torch
import toys

from cl_lightning.finetune.augmentation import Augmentation
from cl_lightning.tasks import Mechanism


def test_the_rate_warms_up_follows_a_cosine_and_shrinks_by_task():
    class Rates(Mechanism):
        def loss(self, module, step):
            rates[module.task, module.epoch] = module.trainer.optimizers[0].param_groups[1]["lr"]
            return {}

    rates = {}
    toys.train_vim(Rates(), epochs=4, lr=0.1, lr_scale=0.5, warmup_epochs=2, warmup_lr=0.001, min_lr=0.002)
    for task in range(3):
        top = 0.1 * 0.5 ** (task + 1)
        cosine = [0.002 + (top - 0.002) * (1 + math.cos(math.pi * epoch / 4)) / 2 for epoch in (2, 3)]
        assert [rates[task, epoch] for epoch in range(4)] == pytest.approx([0.001, (0.001 + top) / 2, *cosine])


def test_the_cross_entropy_sees_the_current_tasks_logits_and_mixed_targets():
    class Check(Mechanism):
        def loss(self, module, step):
            new = slice(module.new_labels.start, module.new_labels.stop)
            targets = step.batch.targets[:, new] / step.batch.targets[:, new].sum(1, keepdim=True)
            self.expected = -(targets * step.logits[:, new].log_softmax(1)).sum(1).mean()
            purest.append(targets.max(1).values.min())
            return {}

    purest = []
    module = toys.train_vim(check := Check(), augmentation=Augmentation())
    torch.testing.assert_close(module.losses["cross_entropy"], check.expected)
    assert min(purest) < 0.8


def test_workers_change_nothing(tmp_path):
    for workers in (0, 1):
        flags = ("--model.augmentation.least_crop=0.5", "--model.augmentation.erasing=1", f"--data.workers={workers}")
        toys.fit_vim(tmp_path / str(workers), *flags)
    torch.testing.assert_close(toys.weights_of(tmp_path / "0"), toys.weights_of(tmp_path / "1"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data.increment=3"], "Task 4 has one class"),
        (["--model.image_size=9"], "no multiple"),
        (["--model.augmentation.policy=rnd"], "timm has no policy 'rnd'"),
        (["--mechanisms.inf_ssm.blocks=[2]"], "some of 0 to 1"),
        (["--mechanisms.snapshot=null"], "InfSsm builds on Snapshot"),
        (["--mechanisms.best_epoch=cl_lightning.callbacks.BestEpoch"], "selection_share"),
        (["--mechanisms.hlm=cl_lightning.callbacks.Hlm"], "Hlm works on a ClipModule, not a VimModule"),
    ],
)
def test_bad_settings_are_refused(flags, message, run):
    with pytest.raises(SystemExit, match=message):
        toys.fit_vim(run, *flags)


def test_features_and_vims_mechanisms_do_not_mix(features, run):
    with pytest.raises(SystemExit, match="Vim learns from images"):
        toys.fit_vim(run, f"--data.root={features}", "--data.benchmark=null")
    with pytest.raises(SystemExit, match="Ewc works on a FineTuneModule"):
        toys.fit(features, run, "--mechanisms.ewc=cl_lightning.callbacks.Ewc")
