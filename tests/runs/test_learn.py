import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import toys

import cl_lightning
from cl_lightning.cli import main
from cl_lightning.data.sources.features import read_features
from cl_lightning.heads.gaussians import fit_gaussian
from cl_lightning.runs import folder, verbs
from cl_lightning.runs.checkpoint import read_checkpoint
from cl_lightning.tasks import TaskModule
from cl_lightning.utils import time_budget

NAMES = ["ant", "bee", "cat", "dog", "eel", "fox", "gnu", "hen", "ibis", "jay"]
STORED = Path(__file__).parent / "stored"


def learn(run, root, out, *flags):
    main(["learn", str(run), str(root), f"--run_dir={out}", "--trainer.accelerator=cpu", *flags])
    return toys.results_of(Path(out))


def state_of(run, mechanism):
    checkpoint = read_checkpoint(Path(run, "last.ckpt"))
    return checkpoint["head"] if mechanism == "DeepHead" else checkpoint["callbacks"][mechanism]


@pytest.fixture
def photos(tmp_path):
    """Ten classes, and the same files as two folders of five."""
    root = toys.write_images(tmp_path / "all", NAMES, 6)
    for index, name in enumerate(NAMES):
        shutil.copytree(root / name, tmp_path / ("first", "second")[index // 5] / name)
    return root


def test_five_and_five_more_predict_as_one_fit_of_two_tasks(photos, toy_clip, capsys):
    toys.fit_folder(photos, "whole", toy_clip, "--data.increment=5")
    toys.fit_folder("first", "half", toy_clip)
    shutil.rmtree("first")
    before = {path: path.read_bytes() for path in Path("half").iterdir()}
    capsys.readouterr()
    results = learn("half", "second", "both")
    assert {path: path.read_bytes() for path in Path("half").iterdir()} == before
    assert (results["classes"], results["task_sizes"], results["test_counts"]) == (NAMES, [5, 5], [0, 5])
    assert (results["accuracy_matrix"][0], results["avg"], results["fm"]) == ([None], None, None)
    shown = capsys.readouterr().out
    assert "New classes (5): 'fox'" in shown
    assert "Not scored, for want of images (5): 'ant'" in shown
    fresh = toys.write_images(Path("fresh"), NAMES, 3, seed=1)
    torch.testing.assert_close(
        *(cl_lightning.load(run).probabilities(fresh) for run in ("whole", "both")), atol=5e-3, rtol=0
    )


def test_more_images_update_a_known_class_and_none_counts_twice(photos, toy_clip, capsys):
    toys.fit_folder("first", "half", toy_clip)
    with pytest.raises(SystemExit, match="learnt all training images"):
        learn("half", "first", "again")
    toys.write_images(Path("first/bee"), ["later"], 5, seed=2)
    assert learn("half", "first", "more")["task_sizes"] == [5, 0]
    assert "Known classes with more images (1): 'bee'" in capsys.readouterr().out
    assert state_of("more", "DeepHead")["counts"] == [6, 11, 6, 6, 6]
    toys.fit_folder("first", "whole", toy_clip)
    torch.testing.assert_close(*(state_of(run, "DeepHead")["panels"] for run in ("more", "whole")))


@pytest.mark.parametrize("name", range(6))
def test_one_more_image_in_the_old_folder_is_learnt_whatever_its_name(toy_clip, name):
    toys.fit_folder(toys.write_images(Path("photos"), NAMES[:2], 4), "run", toy_clip, "--data.test_share=0.7")
    toys.photograph(99).save(f"photos/bee/new{name}.jpg")
    learn("run", "photos", "more")
    assert state_of("more", "DeepHead")["counts"] == [4, 5]


def test_test_repeats_a_learnt_runs_score_and_takes_other_folders_whole(photos, toy_clip, run, capsys):
    toys.fit("first", run, f"--model.encoder.model={toy_clip}", "--data.test_share=null")
    results = learn(run, photos, "more", "--data.test_share=0.3")
    assert verbs.test(Path("more"), []).matrix[-1] == results["accuracy_matrix"][-1]
    assert "They are the run's own;" in capsys.readouterr().out
    toys.write_images(Path("first/ant"), ["fresh"], 7, seed=1)
    assert verbs.test(run, ["--data.root=first"]).counts == [7, 0, 0]
    assert "Skipped 30 images" in capsys.readouterr().out


def test_other_images_under_the_same_names_are_noticed(photos, toy_clip):
    toys.fit_folder("first", "half", toy_clip)
    learn("half", "second", "both")
    with pytest.raises(SystemExit, match="images have changed"):
        learn("half", toys.write_images(Path("second"), NAMES[5:], 6, seed=1), "both")


def test_two_ranks_learn_the_head_that_one_does(photos, toy_clip):
    toys.fit_folder("first", "half", toy_clip)
    command = [sys.executable, "-m", "cl_lightning", "learn", "half", "second", "--trainer.accelerator=cpu"]
    subprocess.run([*command, "--run_dir=two", "--trainer.devices=2"], check=True, timeout=300)
    assert learn("half", "second", "one")["accuracy_matrix"] == toys.results_of(Path("two"))["accuracy_matrix"]
    found = [cl_lightning.load(run).probabilities(photos) for run in ("one", "two")]
    torch.testing.assert_close(*found, atol=5e-3, rtol=0)


def test_three_lines_of_python_and_one_image(photos, toy_clip):
    toys.fit_folder("first", "half", toy_clip)
    toys.write_images(Path("one"), ["yak"], 1, seed=3)
    model = cl_lightning.load("half").learn("one").learn("second")
    assert model.classes == [*NAMES[:5], "yak", *NAMES[5:]]
    assert model.path == Path("runs/half+task3_second").absolute()
    assert len(model.predict("one", top_k=99)) == 11


def test_test_images_of_old_classes_are_scored(photos, toy_clip):
    toys.fit_folder("first", "half", toy_clip)
    Path("second").rename(toys.write_images(Path("new/test"), NAMES[3:7], 2, seed=1).with_name("train"))
    results = learn("half", "new", "both")
    assert results["test_counts"] == [4, 4]
    assert verbs.test(Path("both"), []).matrix[-1] == results["accuracy_matrix"][-1]


@pytest.mark.parametrize("overlay", [(), ("rapf",), ("deep_head",), ("simplecil",), ("ranpac",)])
def test_a_clip_model_keeps_its_old_classes_and_gains_the_new(tmp_path, run, overlay):
    toys.write_features(tmp_path / "all", NAMES, train=60)
    toys.cut_features(tmp_path / "all", tmp_path / "first", range(6))
    toys.cut_features(tmp_path / "all", tmp_path / "second", range(6, 10))
    flags = ["--model.epochs=6", "--model.lr=0.02", "--mechanisms.replay.samples=400"]
    if "model.head.class_path" in (given := toys.settings_of("base/hdsd", *overlay)):
        flags = [f"--{key}={value}" for key, value in toys.smaller(given).items()]
    whole = toys.fit("all", tmp_path / "whole", *flags, configs=overlay)
    toys.fit("first", run, *flags, configs=overlay)
    learn(run, "second", "more")
    scored = verbs.test(Path("more"), ["--data.root=all"])
    assert scored.summary()["last"] > whole["last"] - 6
    assert min(scored.matrix[-1]) > 65


def test_hdsd_grows_a_component_and_merges_a_known_classs_gaussian(tmp_path, run):
    first, second = (toys.write_features(tmp_path / str(n), NAMES[:n], train=9 + n, seed=n) for n in (4, 5))
    toys.fit(first, run)
    learn(run, second, "more")
    old, new = (state_of(each, "Hlm")["components"] for each in (run, "more"))
    assert (len(old), len(new)) == (2, 3)
    torch.testing.assert_close(new[:2], old, atol=0, rtol=0)
    both = read_features(first).train + read_features(second).train
    replay = state_of("more", "GaussianReplay")
    assert replay["counts"] == [27] * 4 + [14]
    torch.testing.assert_close(
        (replay["means"][1], replay["factors"][1]), fit_gaussian(both.features()[both.labels == 1])
    )


@pytest.mark.parametrize("overlay", toys.VIM_OVERLAYS)
def test_every_vim_method_learns_new_and_known_classes(overlay, run):
    toys.fit_vim(run, "--data.increment=5", "--model.epochs=1", configs=[overlay])
    learn(run, toys.write_images(Path("new"), ["ant", "two"], 5), "more")
    assert learn("more", toys.write_images(Path("known"), ["ant", "six"], 5, seed=1), "most")["task_sizes"] == [
        5,
        5,
        1,
        0,
    ]
    old, new = (toys.weights_of(Path(each))["network.head.weight"] for each in (run, "most"))
    assert (len(new), new.isfinite().all()) == (11, True)
    assert (new[:10] - old).abs().max() < 0.01
    assert cl_lightning.load("most").probabilities("new").shape == (10, 11)


def test_importances_keep_their_places_as_the_head_grows(run):
    toys.fit_vim(run, configs=["mas"])
    learn(run, toys.write_images(Path("new"), ["ant", "bee"], 3), "more", "--model.lr=0", "--model.warmup_lr=0")
    old, new = (state_of(each, "Mas")["importance"] for each in (run, "more"))
    torch.testing.assert_close(new[-12:-2], old[-10:])  # the old classes' biases, which the new logits do not touch
    assert len(new) == len(old) + 2 * (8 + 1)


def test_an_interrupted_learn_resumes_to_the_same_weights(features, run, tmp_path, monkeypatch):
    toys.fit(features, run)
    toys.write_features(tmp_path / "new", NAMES[:3], seed=1)
    learn(run, "new", "whole")
    monkeypatch.setattr(time_budget, "EVERY_SECONDS", 0)
    monkeypatch.setattr(folder, "WORK_PER_SAVE", 0)
    with monkeypatch.context() as patch:
        step = TaskModule.training_step
        patch.setattr(TaskModule, "training_step", lambda self, *rest: step(self, *rest) if self.epoch < 2 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            learn(run, "new", "broken")
    assert Path("broken/last.ckpt").exists()
    learn(run, "new", "broken")
    torch.testing.assert_close(*(toys.weights_of(Path(each)) for each in ("whole", "broken")), atol=0, rtol=0)


def test_a_run_of_format_1_learns_on(tmp_path):
    classes = toys.results_of(STORED / "v1/run")["classes"]
    toys.write_features(tmp_path / "new", [classes[0], "ant"], train=7, seed=1)
    assert learn(STORED / "v1/run", "new", "more")["classes"] == [*classes, "ant"]
    assert state_of("more", "GaussianReplay")["counts"] == [107, *[100] * (len(classes) - 1), 7]


def test_what_cannot_be_learnt_is_refused_and_leaves_nothing(photos, toy_clip, features, tmp_path):
    toys.fit_folder("first", "half", toy_clip)
    toys.fit_folder("first", "other", toy_clip, "--seed_everything=0", "--data.images_per_class=3")
    toys.fit_vim(tmp_path / "vim")
    learn("half", "second", "both")
    cl_lightning.load("half").export("export")
    toys.write_images(Path("upper"), ["CAT"], 2, seed=1)
    elsewhere = toys.write_clip(tmp_path / Path(toy_clip).name, seed=1)
    for arguments, message in [
        (("half", "second", "half"), "stays as it is"),
        (("other", "second", "both"), "began from another model"),
        (("export", "second", "new"), "is an export"),
        (("half", "second", "export"), "holds an exported model"),
        (("half", "nowhere", "new"), "nowhere is not a folder"),
        (("half", "upper", "new"), "'cat' and 'CAT' as the same text"),
        (("half", "second", "new", f"--model.encoder.model={elsewhere}"), "weights with another 'sha256'"),
        (("half", "second", "new", "--model.head=cl_lightning.heads.SimpleCil"), "learnt with another head"),
        (("half", "second", "new", "--mechanisms.x=cl_lightning.callbacks.PriorCorrection"), "FrozenModule has none"),
        (("vim", "second", "new", "--mechanisms.x=cl_lightning.callbacks.Ewc"), "cannot start halfway"),
        (("vim", "upper", "new"), "Add images of a second class"),
    ]:
        with pytest.raises(SystemExit, match=message):
            learn(*arguments)
    assert not Path("new").exists()
