"""The code of docs/writing-a-method.md, as it stands there, and what that page promises of it."""

import re
import signal
from functools import partial
from pathlib import Path

import processes
import pytest
import toys

GUIDE = (toys.ROOT / "docs/writing-a-method.md").read_text()
STEP = "cl_lightning.tasks:TaskModule.training_step"


@pytest.fixture
def command(features):
    Path("mine").mkdir()
    for text, name in re.findall(r"```\w+\n(# (\S+)\n.*?)```", GUIDE, re.DOTALL):
        Path("mine", name).write_text(text)
    flags = ["--trainer.log_every_n_steps=1", "--model.lr=0.02", "--mechanisms.distil.weight=20"]
    return lambda run, *more: toys.fit_arguments(features, run, *flags, *more, configs=["mine/distil.yaml"])


def test_it_is_short_and_holds_the_features(command):
    assert len(Path("mine/distil.py").read_text().splitlines()) <= 32
    processes.succeed(command("held"))
    processes.succeed(command("free", "--mechanisms.distil.weight=0"))
    held, free = toys.curves("held"), toys.curves("free")
    assert held["distil/drift"][-1][1] < free["distil/drift"][-1][1] / 2
    assert held["loss/distil"][-1][1] == pytest.approx(20 * held["distil/drift"][-1][1])
    assert "HDSD + distil.Distil" in processes.succeed(["report", "held"])[0].out


def test_it_gets_ddp_and_resume(command):
    processes.succeed(command("whole"))
    processes.succeed(command("ranks"), ranks=2)
    fault = {0: (STEP, 14, partial(signal.raise_signal, signal.SIGKILL))}
    assert processes.run(command("broken"), faults=fault)[0].status == -signal.SIGKILL
    processes.succeed(command("broken"))
    whole, ranks, broken = map(toys.curves, ("whole", "ranks", "broken"))
    assert broken == whole
    assert dict(ranks["loss/distil"]) == pytest.approx(dict(whole["loss/distil"]), rel=1e-2, abs=1e-5)


def test_a_checkpoint_does_not_fetch_the_code_beside_it(command):
    processes.succeed(command("mine/run"))
    Path("mine/run/distil.py").write_text("import os; os.mkdir('sprung')")
    (ended,) = processes.run(["test", "mine/run"])
    assert (ended.status, len(ended.err.splitlines()), Path("sprung").exists()) == (1, 1, False)
    assert "PYTHONPATH" in ended.err
    assert toys.python("-m", "cl_lightning", "test", "mine/run", PYTHONPATH="mine").returncode == 0
