"""Heads in a run: what they are given, and what is refused."""

from pathlib import Path

import pytest
import torch
import toy_encoders
import toys
from safetensors.torch import load_file

import cl_lightning
from cl_lightning.cli import main
from cl_lightning.heads import Head, SimpleCil
from cl_lightning.runs import verbs
from cl_lightning.utils.errors import InputError


def test_a_head_is_given_its_tasks_training_rows_and_no_later_class(features):
    class Nosy(SimpleCil):
        uses_text, tasks = True, []

        def fit(self, task):
            self.tasks.append(task)

    module, _ = toys.train_head(features, Nosy())
    stored = load_file(features / "train.safetensors")
    assert [(len(task.classes), len(task.text)) for task in Nosy.tasks] == [(2, 2), (4, 4), (6, 6)]
    for index, task in enumerate(Nosy.tasks):
        assert task.features.equal(stored["features"][stored["labels"] // 2 == index])
    assert (module.trainer.optimizers, module.global_step) == ([], 3)


def test_without_a_head_it_is_zero_shot_clip(features, tmp_path):
    frozen = toys.fit(features, tmp_path / "a", "--model.head=null", configs=["deep_head"])
    idle = toys.fit(features, tmp_path / "b", configs=["zero_shot"])
    assert (frozen["method"], frozen["accuracy_matrix"]) == ("Zero-shot", idle["accuracy_matrix"])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (name, value, f"changes '{name}'")
        for name, value in {"means": {0: torch.ones(2)}, "scale": 2.0, "sums": torch.ones(2, 16)}.items()
    ],
)
def test_state_that_would_not_come_back_is_refused(name, value, message, features):
    class Careless(SimpleCil):
        def fit(self, task):
            setattr(self, name, value)

    with pytest.raises(InputError, match=message):
        toys.train_head(features, Careless())


@pytest.mark.parametrize(("configs", "method"), [((), "HDSD"), (("rapf",), "RAPF"), (("zero_shot",), "Zero-shot")])
def test_a_method_that_needs_text_refuses_an_encoder_without(configs, method, tmp_path, run):
    photos, encoder = toys.write_images(tmp_path / "photos", "ab", 2), toy_encoders.write_timm(tmp_path / "vit")
    with pytest.raises(SystemExit, match=f"^cl-lightning: {method} compares images with text, .* has no text[^\n]*$"):
        toys.fit(photos, run, f"--model.encoder.model={encoder}", configs=configs)
    assert not run.exists()


class Neighbour(Head):
    """Predicts by what it has `saved`, which no export holds."""

    saved = ("rows", "labels", "counts")

    def build(self, classes, width):
        self.rows, self.labels, self.counts = (
            torch.zeros(0, width),
            torch.zeros(0, dtype=torch.long),
            torch.zeros(classes),
        )

    def fit(self, task):
        self.rows, self.labels = torch.cat([self.rows, task.features]), torch.cat([self.labels, task.labels])
        self.counts += task.labels.bincount(minlength=len(self.counts))

    def forward(self, features):
        return torch.eye(len(self.counts))[self.labels[torch.cdist(features, self.rows).argmin(1)]]


def test_a_head_that_scores_by_its_saved_state_tests_and_learns_but_does_not_predict(features, run, monkeypatch):
    monkeypatch.setattr(toys, "Neighbour", Neighbour, raising=False)
    monkeypatch.setattr(Neighbour, "__module__", "toys")
    results = toys.fit(features, run, "--model.head=toys.Neighbour", configs=["simplecil"])
    assert verbs.test(run, ["--trainer.accelerator=cpu"]).matrix[-1] == results["accuracy_matrix"][-1]
    more = verbs.learn(
        run, toys.write_features(Path("more"), ["ant"], train=3, seed=1), None, ["--trainer.accelerator=cpu"]
    )
    assert torch.load(more / "last.ckpt")["head"]["counts"].tolist() == [20] * 6 + [3]
    with pytest.raises(InputError, match="reads its buffers alone"):
        cl_lightning.load(run)


@pytest.mark.parametrize("flag", ["--model.head=null", "--model.head.random_features=60"])
def test_a_stored_run_refuses_another_head(flag, features, run):
    toys.fit(features, run, "--model.head=RanPac", "--model.head.random_features=50", configs=["simplecil"])
    for verb in (["test", str(run)], ["learn", str(run), str(toys.write_features(Path("more"), ["ant"], seed=1))]):
        with pytest.raises(SystemExit, match="learnt with another head"):
            main([*verb, flag])


def test_too_few_logits_are_refused(features):
    class Short(SimpleCil):
        def forward(self, features):
            return super().forward(features)[:, :2]

    with pytest.raises(InputError, match="a logit for each class"):
        toys.train_head(features, Short())


def test_settings_of_gradients_are_ignored(features, run):
    flags = ("--trainer.accumulate_grad_batches=2", "--trainer.gradient_clip_val=1")
    assert toys.fit(features, run, *flags, configs=["simplecil"])["last"] > 80
