"""What earlier releases stored."""

import shutil
from pathlib import Path

import pytest
import torch
import toys
import yaml
from safetensors.torch import load_file

from cl_lightning.cli import main
from cl_lightning.encoders.settings import restore
from cl_lightning.inference.stored import StoredModel
from cl_lightning.runs import config, upgrade
from cl_lightning.runs.checkpoint import read_checkpoint
from cl_lightning.runs.config import flatten
from cl_lightning.runs.experiment import Experiment
from cl_lightning.runs.formats import classifier_of

STORED = Path(__file__).parent / "stored"
OLD_METHODS = "deep_head rapf zero_shot no_gfm no_hlm seq er lucir xder ewc si mas lwf_abc inf_ssm_plus"


@pytest.mark.parametrize("version", sorted(path.name for path in STORED.iterdir()))
def test_upgraded_settings_are_what_this_release_resolves(version):
    """If this fails, a class has moved or gained an argument: add that to `upgrade.MOVED` or `upgrade.ADDED`."""
    settings = upgrade.upgrade(yaml.safe_load((STORED / version / "run/config.yaml").read_text()))
    resolved = Experiment("fit", settings).resolved
    for each in (settings, resolved):
        del each["trainer"], each["data"]["root"]
    assert flatten(resolved) == flatten(settings)
    assert upgrade.upgrade(settings) == settings


def test_a_class_that_moved_and_gained_an_argument_keeps_its_state_and_its_row(features, run, monkeypatch, capsys):
    toys.fit(features, "runs/old_seed0")
    toys.fit(features, "runs/old_seed1", "--seed_everything=1")
    stored = Path("runs/old_seed0/config.yaml")
    stored.write_text(stored.read_text().replace("callbacks.SparseLoss", "callbacks.L1").replace("beta: 0.0005", ""))
    monkeypatch.setitem(upgrade.MOVED, "cl_lightning.callbacks.L1", "cl_lightning.callbacks.SparseLoss")
    monkeypatch.setitem(upgrade.ADDED, "cl_lightning.callbacks.SparseLoss", {"beta": 0.0005})
    capsys.readouterr()
    main(["report", "runs"])
    (row,) = (line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("old"))
    assert row[:3] == ["old", "HDSD", "2"]
    monkeypatch.setitem(upgrade.MOVED, "cl_lightning.callbacks.Hlm", "cl_lightning.callbacks.Hierarchy")
    assert "components" in read_checkpoint(Path("runs/old_seed0/last.ckpt"))["callbacks"]["Hierarchy"]


def test_a_run_resumes_when_a_users_class_has_gained_an_argument(features, run, monkeypatch):
    code = "from cl_lightning.tasks import Mechanism\nclass Own(Mechanism):\n    def __init__(self, {}): ...\n"
    command = ["-m", "cl_lightning", *toys.fit_arguments(features, run, "--mechanisms.own=own.Own")]
    for arguments in ("a: int = 1", "a: int = 1, b: int = 2"):
        Path("own.py").write_text(code.format(arguments))
        shutil.rmtree("__pycache__", ignore_errors=True)
        assert toys.python(*command).returncode == 0
    assert "other settings of 'mechanisms.own.b'" in toys.python(*command, "--mechanisms.own.b=3").stderr


def test_a_users_argument_may_be_a_mapping_with_any_keys(features, run):
    code = "import cl_lightning.tasks\nclass Own(cl_lightning.tasks.Mechanism):\n"
    Path("own.py").write_text(code + "    def __init__(self, a: dict[str, int]): ...\n")
    Path("own.yaml").write_text("mechanisms: {own: {class_path: own.Own, init_args: {a: {golden retriever: 2}}}}")
    script = "import own, cl_lightning.cli as cli, sys; cli.main(sys.argv[1:]); cli.main(['test', 'run'])"
    done = toys.python("-c", script, *toys.fit_arguments(features, run, configs=["own.yaml"]))
    assert "They are the run's own" in done.stdout, done.stderr


def test_the_deep_heads_settings_as_a_mechanism_are_the_heads():
    def resolved(text="", flags=()):
        Path("own.yaml").write_text(text)
        return flatten(Experiment("fit", config.load(["digits", "deep_head", "own.yaml"]), flags).resolved)

    today = resolved("model: {head: {rank: 3}, learn_held_out: true}")
    assert resolved("{model: {epochs: 2}, mechanisms: {deep_head: {rank: 3, learn_held_out: true}}}") == today
    flags = ["--mechanisms.deep_head.rank", "3", "--model.lr", "1", "--mechanisms.deep_head.learn_held_out=true"]
    assert resolved(flags=flags) == today
    old = "mechanisms: {h: {class_path: cl_lightning.callbacks.DeepHead, init_args: {rank: 3, learn_held_out: true}}}"
    assert resolved(old) == today
    for text in ("{deep_head: true}", "{deep_head: {class_path: DeepHead}}"):
        assert resolved(f"{{mechanisms: {text}, model: {{encoder: {{class_path: ClipEncoder}}}}}}") == resolved()
    assert resolved("mechanisms: {deep_head: null}")["model.head"] is None


@pytest.mark.parametrize("name", [f"{name}.yaml" for name in OLD_METHODS.split()])
def test_results_without_a_title_get_the_one_that_a_run_records(name, features, run):
    is_vim = name in toys.VIM_OVERLAYS
    results = (
        toys.fit_vim(run, "--model.epochs=1", configs=[name]) if is_vim else toys.fit(features, run, configs=[name])
    )
    old = {key: value for key, value in results.items() if key not in ("method", "headline_scores")}
    assert upgrade.upgrade_results(old, yaml.safe_load((run / "config.yaml").read_text())) == results


def test_an_old_runs_config_treats_images_as_that_run_did_and_resumes_it(run):
    shutil.copytree(STORED / "v2/run", run)
    settings = toys.settings_of(str(run / "config.yaml"))
    assert (settings["data.framing"], settings["data.duplicates"]) == ("crop", "keep")
    before = toys.results_of(run)["accuracy_matrix"]
    main(["fit", f"--config={run / 'config.yaml'}", f"--data.root={STORED / 'v2/features'}", f"--run_dir={run}"])
    assert toys.results_of(run)["accuracy_matrix"] == before


def test_an_unfinished_deep_head_of_format_2_resumes_by_its_old_command(run):
    """It was stopped in the second of the idle epochs that its second task then had."""
    shutil.copytree(STORED / "v2/unfinished", run)
    command = [
        "fit",
        "-c",
        "base/hdsd",
        "-c",
        "deep_head",
        f"--data.root={STORED / 'v2/features'}",
        "--data.increment=2",
    ]
    command += ["--model.epochs", "2", "--mechanisms.deep_head.rank", "4", "--trainer.accelerator=cpu"]
    for folder in (run, "whole"):
        main([*command, f"--run_dir={folder}"])
    assert toys.results_of(run)["accuracy_matrix"] == toys.results_of(Path("whole"))["accuracy_matrix"]
    heads = [read_checkpoint(Path(each, "last.ckpt"))["head"] for each in (run, "whole")]
    for head in heads:  # a factor's rows have arbitrary signs
        head["factors"] = [factor * factor.sum(1, keepdim=True).sign() for factor in head["factors"]]
    torch.testing.assert_close(*heads)


@pytest.mark.parametrize("version", ["v1", "v2", "v4"])
def test_a_stored_export_has_the_head_that_its_run_scored(version):
    stored, test = (
        StoredModel.read(STORED / version / "export_of_head"),
        load_file(STORED / version / "features/test.safetensors"),
    )
    logits = classifier_of(stored.description["backbone"]).restore(stored.description, stored.tensors)(test["features"])
    accuracy = 100 * (logits.argmax(1) == test["labels"]).double().mean().item()
    assert accuracy == pytest.approx(toys.results_of(STORED / version / "run")["last"])
    assert restore(stored.description["encoder"]).names == toys.OPENAI
