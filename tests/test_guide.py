"""The code of docs/writing-a-method.md, as it stands there, and what that page promises of it."""

import csv
import inspect
import os
import re
import signal
from functools import partial
from pathlib import Path

import numpy as np
import processes
import pytest
import toys
from sklearn.neighbors import NearestCentroid

from cl_lightning.data.images import FileImage
from cl_lightning.encoders import Encoder
from cl_lightning.heads import Head
from cl_lightning.tasks import Mechanism, TaskCallback

GUIDE = (toys.ROOT / "docs/writing-a-method.md").read_text()
STEP = "cl_lightning.tasks:TaskModule.training_step"


@pytest.fixture
def command(features):
    Path("mine").mkdir()
    for text, name in re.findall(r"```\w+\n(# (\S+)\n.*?)```", GUIDE, re.DOTALL):
        Path("mine", name).write_text(text)
    flags = ["--trainer.log_every_n_steps=1", "--model.lr=0.02", "--mechanisms.distil.weight=20"]
    return lambda run, *more: toys.fit_arguments(features, run, *flags, *more, configs=["mine/distil.yaml"])


def test_the_head_is_short_and_predicts_what_it_scored(command, toy_clip):
    assert len(Path("mine/nearest_mean.py").read_text().splitlines()) <= 25
    for seed, split in enumerate(("train", "test")):
        toys.write_images(Path("photos", split), "abcd", 10, seed=seed)
    flags = [f"--model.encoder.model={toy_clip}", "--model.encoder.precision=float32", "--data.framing=crop"]
    processes.succeed(toys.fit_arguments("photos", "run", *flags, configs=["mine/nearest_mean.yaml"]), ranks=2)
    (ended,) = processes.run(["predict", "run", "photos/test"])
    assert (ended.status, "PYTHONPATH" in ended.err, ended.out) == (1, True, "")
    more = toys.write_images(Path("more"), "e", 3, seed=2)
    verbs = [["export", "run", "--out=out", "--format=onnx"], ["learn", "run", more], ["predict", "out", "photos/test"]]
    done = [
        toys.python("-m", "cl_lightning", *verb, PYTHONPATH=os.pathsep.join(["mine", str(toys.ROOT)])) for verb in verbs
    ]
    assert [each.returncode for each in done] == [0] * 3, [each.stderr for each in done]
    found = [label for _, label, _ in csv.reader(done[-1].stdout.splitlines()[1:])]
    paths = (sorted(Path("photos", split).glob("*/*")) for split in ("train", "test"))
    train, test = (
        Encoder(toy_clip, precision="float32").encode_images([FileImage(str(x)) for x in each]) for each in paths
    )
    labels = np.repeat([*"abcd"], 10)
    assert found == NearestCentroid().fit(train["features"], labels).predict(test["features"]).tolist()
    results = toys.results_of(Path("run"))
    assert (results["method"], results["last"]) == ("Nearest mean", pytest.approx(100 * (labels == found).mean()))
    assert toys.results_of(Path("runs/run+task3_more"))["classes"] == [*"abcde"]


def test_the_guide_gives_each_hooks_signature():
    for kind in (Head, TaskCallback, Mechanism):
        for name, hook in vars(kind).items():
            if inspect.isfunction(hook) and hook.__doc__ and name != "on_fit_start":
                arguments = ", ".join(rf"{each}(: [^`]+)?" for each in inspect.signature(hook).parameters)
                assert re.search(rf"`{name}\({arguments}\) -> ", GUIDE), name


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
