"""What is scored is what predicts and exports, or those verbs refuse."""

import json
from pathlib import Path

import pytest
import toys

import cl_lightning
from cl_lightning.cli import main
from cl_lightning.clip import ClipModule
from cl_lightning.tasks import Mechanism


class Hook(Mechanism):
    """Scores by other logits, which it swaps in by a forward hook."""

    def on_build(self, module):
        def swap(module, inputs, output):
            return output if module.training else (output[0], -output[1])

        module.register_forward_hook(swap)


class InPlace(Mechanism):
    def on_validation_batch_end(self, trainer, module, logits, *rest):
        logits[:, : module.new_labels.start] += 30


class OwnModule(ClipModule):
    pass


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    for kind in (Hook, InPlace, OwnModule):
        monkeypatch.setattr(toys, kind.__name__, kind, raising=False)
        monkeypatch.setattr(kind, "__module__", "toys")


@pytest.mark.parametrize(
    ("method", "flags"),
    [
        ("base/hdsd", ["--mechanisms.own=toys.Hook"]),
        ("base/hdsd", ["--mechanisms.own=toys.Hook", "--trainer.precision=bf16-mixed"]),
        ("base/hdsd", ["--mechanisms.own=toys.InPlace"]),
        ("simplecil", ["--mechanisms.own=toys.Hook"]),
        ("vim", ["--mechanisms.own=toys.Hook"]),
    ],
)
def test_logits_that_a_mechanism_has_changed_neither_predict_nor_export(method, flags, features, run):
    results = toys.fit_vim(run, *flags) if method == "vim" else toys.fit(features, run, *flags, configs=[method])
    assert results["last"] is not None
    for command in (["predict", str(run), "x.jpg"], ["export", str(run), "--out=out"]):
        with pytest.raises(SystemExit, match="write the classifier as a Head"):
            main(command)
    assert not Path("out").exists()


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_rounding_is_no_change(precision, features, tmp_path):
    toys.fit(features, "clip", f"--trainer.precision={precision}")
    toys.fit_vim(tmp_path / "vim", f"--trainer.precision={precision}")
    assert [len(cl_lightning.load(run).classes) for run in ("clip", "vim")] == [6, 10]


def test_a_subclass_of_a_module_returns_its_results_and_does_not_predict(features):
    Path("own.yaml").write_text("model: {class_path: toys.OwnModule, init_args: {epochs: 1}}")
    model = cl_lightning.fit("own.yaml", flags=["--data.root", features])
    assert model.results["last"] > 50
    with pytest.raises(cl_lightning.InputError, match="declares no `backbone`"):
        model.export("out")


@pytest.mark.parametrize(("path", "message"), [("this.Head", "PYTHONPATH"), ("os.system", "is not a Head")])
def test_an_export_cannot_choose_what_is_imported_or_called(path, message, features, run, capsys):
    toys.fit(features, run, configs=["simplecil"])
    cl_lightning.load(run).export("out")
    description = json.loads(Path("out/model.json").read_text())
    Path("out/model.json").write_text(json.dumps(description | {"head": {"class_path": path}}))
    with pytest.raises(cl_lightning.InputError, match=message):
        cl_lightning.load("out").predict(toys.photograph(0))
    assert "Zen of Python" not in capsys.readouterr().out
