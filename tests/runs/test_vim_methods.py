"""Every bundled Vim method, through the command line."""

import subprocess
import sys

import pytest
import torch
import toys

from cl_lightning.cli import main
from cl_lightning.runs import folder
from cl_lightning.tasks import TaskModule

METHODS = [name.removesuffix(".yaml") for name in toys.VIM_OVERLAYS]
# The authors' protocol: every augmentation, and the best epoch by held-out images.
PROTOCOL = ["--data.selection_share=0.2", "--mechanisms.best_epoch=cl_lightning.callbacks.BestEpoch"]
PROTOCOL += [
    f"--model.augmentation.{each}" for each in ("least_crop=0.5", "policy=rand-m9", "erasing=0.5", "mixup=0.8")
]


def test_each_method_learns_its_own_weights_and_states_its_exemplars(tmp_path):
    plugged = [[name, "inf_ssm"] for name in METHODS if name != "seq" and "inf_ssm" not in name]
    learnt = {}
    for configs in [[name] for name in METHODS] + plugged:
        results = toys.fit_vim(run := tmp_path / "+".join(configs), configs=configs)
        assert results["provenance"]["exemplars"] == (50 if configs[0] in ("er", "lucir", "xder") else 0)
        weights = torch.cat([x.flatten() for x in toys.weights_of(run).values()])
        assert learnt.setdefault(weights.numpy().tobytes(), configs) == configs
    assert len(learnt) == 17


@pytest.mark.parametrize("method", METHODS)
def test_an_interrupted_run_goes_on_to_the_same_weights(method, tmp_path, monkeypatch, capsys):
    expected = toys.fit_vim(tmp_path / "whole", *PROTOCOL, configs=[method])
    monkeypatch.setattr(folder, "SAVE_EVERY_SECONDS", 0)
    monkeypatch.setattr(folder, "WORK_PER_SAVE", 0)
    training_step, failures = TaskModule.training_step, [7, 8]  # in the second task's last epoch, and the third's first

    def failing(module, batch, batch_index):
        if failures and module.global_step == failures[0]:
            raise MemoryError(failures.pop(0))
        return training_step(module, batch, batch_index)

    monkeypatch.setattr(TaskModule, "training_step", failing)
    for _ in range(2):
        with pytest.raises(MemoryError):
            toys.fit_vim(tmp_path / "broken", *PROTOCOL, configs=[method])
    results = toys.fit_vim(tmp_path / "broken", *PROTOCOL, configs=[method])
    torch.testing.assert_close(*(toys.weights_of(tmp_path / name) for name in ("whole", "broken")), rtol=0, atol=0)
    assert results["accuracy_matrix"] == expected["accuracy_matrix"]
    assert results["provenance"]["exemplars"] == expected["provenance"]["exemplars"]
    main(["test", str(tmp_path / "broken")])
    assert f"Last {results['last']:.2f}   AA {results['aa']:.2f}   (on" in capsys.readouterr().out


@pytest.mark.parametrize("configs", [["xder", "ewc", "inf_ssm_plus"], ["si", "lucir"], ["er", "mas", "lwf_abc"]])
def test_two_ranks_learn_what_one_does(configs, tmp_path):
    flags = [*PROTOCOL, "--data.batch_size=7"]  # which leaves a rank nothing of a task's last batch
    toys.fit_vim(tmp_path / "one", *flags, configs=configs)
    arguments = toys.vim_arguments(tmp_path / "two", *flags, "--trainer.devices=2", configs=configs)
    done = subprocess.run(
        [sys.executable, "-m", "cl_lightning", *arguments], capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    assert "The scan runs in numba on cpu." in done.stderr
    one, two = (toys.weights_of(tmp_path / name) for name in ("one", "two"))
    for name in one:  # not the largest gap: Adam magnifies the rounding of a gradient that is all but zero
        assert (one[name] - two[name]).abs().quantile(0.9) < 1e-4, name


@pytest.mark.parametrize("configs", [["xder", "mas", "inf_ssm_plus"], ["si", "lucir", "lwf_abc"], ["er", "ewc"]])
def test_mixed_precision_trains(configs, run, device):
    toys.fit_vim(
        run, *PROTOCOL, "--trainer.precision=bf16-mixed", f"--trainer.accelerator={device.type}", configs=configs
    )
    assert all(weight.isfinite().all() for weight in toys.weights_of(run).values())
