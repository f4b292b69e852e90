import doctest
import importlib
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import toys
from safetensors.torch import load_file, save_file

import cl_lightning
from cl_lightning.cli import main


def command(*arguments):
    return toys.python("-m", "cl_lightning", *arguments)


@pytest.fixture
def photos(tmp_path):
    return toys.write_images(tmp_path / "photos", ["cat", "crème brûlée", "007", "犬"], 6)


def test_configs_and_help_do_not_import_pytorch():
    script = "import sys, cl_lightning.cli as cli; cli.main(['configs']); assert 'torch' not in sys.modules"
    listing = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "cifar100_b0inc10.yaml" in listing
    assert "Learn the tasks in order" in command("--help").stdout


def test_a_fresh_process_ends_without_reports_of_leaks(tmp_path):
    ended = command("test", str(tmp_path))
    assert (ended.returncode > 0, len(ended.stderr.splitlines())) == (True, 1), ended.stderr


def test_a_mistyped_verb_gets_the_nearest(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["reprot", "runs"])
    assert "Did you mean report?" in capsys.readouterr().err


def test_help_with_a_config_lists_the_settings(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "--config", "digits", "--help"])
    assert "--data.increment" in capsys.readouterr().out


def test_encode_overwrites_only_what_it_left_unfinished(photos, toy_clip):
    encode = ["encode", "--config=base/hdsd", f"--data.root={photos}", f"--model.encoder.model={toy_clip}", "--out=out"]
    main(encode)
    Path("out/test.safetensors").unlink()
    main(encode)
    Path("out/test.safetensors").unlink()
    save_file({"mine": torch.ones(1)}, "out/train.safetensors")
    with pytest.raises(SystemExit, match=r"train\.safetensors is in the way"):
        main(encode)
    assert [*load_file("out/train.safetensors")] == ["mine"]


def test_a_new_process_scores_what_the_run_reported(photos, toy_clip, run):
    results = toys.fit(photos, run, f"--model.encoder.model={toy_clip}")
    done = command("test", run, "--trainer.accelerator=cpu")
    assert (done.returncode, done.stderr) == (0, "")
    assert f"Last {results['last']:.2f}   AA {results['aa']:.2f}" in done.stdout


def test_test_takes_other_images_of_the_same_classes(photos, toy_clip, run, tmp_path, capsys):
    classes = toys.fit(photos, run, f"--model.encoder.model={toy_clip}")["classes"]
    toys.write_images(tmp_path / "new" / "test", classes, 7, seed=1)
    capsys.readouterr()
    main(["test", str(run), "--data.root=new"])
    assert [line.split()[2] for line in capsys.readouterr().out.splitlines()[2:4]] == ["14", "14"]
    toys.write_images(tmp_path / "new" / "test", ["zebra"], 1)
    with pytest.raises(SystemExit, match="classes"):
        main(["test", str(run), "--data.root=new"])


def test_test_keeps_the_runs_own_split_for_its_own_data_alone(photos, toy_clip, run, tmp_path, capsys):
    flags = (f"--model.encoder.model={toy_clip}", "--data.images_per_class=4")
    classes = toys.fit(photos, run, *flags, configs=["validation"])["classes"]
    main(["test", str(run), f"--data.root={photos.rename('moved')}"])
    assert re.search("on 4 validation images .* are the run's own", capsys.readouterr().out)
    toys.write_images(tmp_path / "new" / "test", classes, 7, seed=1)
    main(["test", str(run), "--data.root=new"])
    assert re.search("on 28 test images .* not the run's own", capsys.readouterr().out)


def test_a_cold_and_a_warm_cache_give_the_same_run(photos, toy_clip, tmp_path):
    for name in ("cold", "warm"):
        toys.fit(photos, tmp_path / name, f"--model.encoder.model={toy_clip}", configs=["hdsd_as_printed"])
    assert toys.weights_of(tmp_path / "cold")["fmm.general"].equal(toys.weights_of(tmp_path / "warm")["fmm.general"])


def test_encoded_features_train_as_the_images_do_and_need_no_weights(photos, toy_clip, tmp_path):
    encoder = f"--model.encoder.model={toy_clip}"
    arguments = ["encode", "--config", "base/hdsd", "--out", "features", f"--data.root={photos}", encoder]
    main([*arguments, "--trainer.accelerator=cpu"])
    with pytest.raises(SystemExit, match="holds features already"):
        main(arguments)
    from_images = toys.fit(photos, tmp_path / "a", encoder, "--data.class_order=1", configs=["validation"])
    absent = f"--model.encoder.model=local-dir:absent/{Path(toy_clip).name}"
    from_features = toys.fit("features", tmp_path / "b", absent, "--data.class_order=1", configs=["validation"])
    for results in (from_images, from_features):
        del results["provenance"]["seconds"], results["provenance"]["content_hash"]
    assert from_features == from_images
    assert toys.weights_of(tmp_path / "a")["fmm.general"].equal(toys.weights_of(tmp_path / "b")["fmm.general"])


def test_the_default_run_folder_is_named_after_the_configs(features):
    main(["fit", "--data.root", str(features), "--config", "base/hdsd", "--config", "zero_shot.yaml"])
    assert Path("runs/hdsd+zero_shot_seed0/results.json").exists()


def test_bad_input_gets_one_line_and_leaves_no_run():
    done = command("fit", "--config", "imnet100_b0inc10.yaml", "--data.root", "no\x1b[2Jwhere")
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert r"no\x1b[2Jwhere is not a folder" in done.stderr
    assert not Path("runs").exists()


def test_docstring_examples():
    names = [module.name for module in pkgutil.walk_packages(cl_lightning.__path__, "cl_lightning.")]
    outcomes = [doctest.testmod(importlib.import_module(name)) for name in names if not name.endswith(".mamba")]
    assert sum(outcome.attempted for outcome in outcomes) > 0
    assert sum(outcome.failed for outcome in outcomes) == 0
