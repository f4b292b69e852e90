"""What earlier releases stored."""

import shutil
from pathlib import Path

import pytest
import toys
import yaml

from cl_lightning.cli import main
from cl_lightning.runs import upgrade
from cl_lightning.runs.checkpoint import read_checkpoint
from cl_lightning.runs.config import flatten
from cl_lightning.runs.experiment import Experiment

STORED = Path(__file__).parent / "stored"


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
