"""Heads in a run: what they are given, and what is refused."""

import pytest
import torch
import toy_encoders
import toys
from safetensors.torch import load_file

from cl_lightning.heads import SimpleCil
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
    [("means", torch.ones(2), "would lose 'means'"), ("sums", torch.ones(2, 16), "adds or reshapes 'sums'")],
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


def test_settings_of_gradients_are_ignored(features, run):
    flags = ("--trainer.accumulate_grad_batches=2", "--trainer.gradient_clip_val=1")
    assert toys.fit(features, run, *flags, configs=["simplecil"])["last"] > 80
