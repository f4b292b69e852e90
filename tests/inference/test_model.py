import csv
import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import open_clip
import pytest
import torch
import toys
from PIL import Image

import cl_lightning
from cl_lightning.cli import main
from cl_lightning.data.framing import whole
from cl_lightning.data.images import FileImage
from cl_lightning.encoders.open_clip import ClipWeights
from cl_lightning.inference.stored import StoredModel
from cl_lightning.runs import verbs
from cl_lightning.tasks import TaskModule
from cl_lightning.utils.errors import InputError
from cl_lightning.utils.files import cache_folder

NAMES = ["=cat", "crème, brûlée", "007", "犬"]
METHODS = ["deep head", "hdsd", "vim", "lucir"]
STORED = toys.ROOT / "tests/runs/stored"


@pytest.fixture(scope="module")
def runs(tmp_path_factory, toy_clip):
    """A finished run of each kind, beside its data."""
    root = tmp_path_factory.mktemp("runs")
    for seed, split in enumerate(("train", "test")):
        toys.write_images(root / split, NAMES, 9, seed=seed)
    data = tmp_path_factory.mktemp("data")
    for split in ("train", "test"):
        (data / split).symlink_to(root / split)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CL_LIGHTNING_CACHE", str(root / "cache"))
        toys.fit_folder(data, root / "deep head", toy_clip)
        toys.fit(data, root / "hdsd", f"--model.encoder.model={toy_clip}", "--model.lr=0.05")
        flags = (f"--data.root={data}", "--data.benchmark=null", "--data.increment=2", "--data.images_per_class=9")
        toys.fit_vim(root / "vim", *flags, "--model.augmentation.scoring_crop=0.7", "--model.lr=0.05")
        toys.fit_vim(root / "lucir", *flags, configs=["lucir"])
    return root


def predict(capsys, *arguments):
    capsys.readouterr()
    main(["predict", *map(str, arguments)])
    return capsys.readouterr().out


@pytest.mark.parametrize("method", METHODS)
def test_a_loaded_model_and_its_export_predict_what_the_run_scored(runs, method, monkeypatch):
    logits, step = [], TaskModule.test_step
    monkeypatch.setattr(TaskModule, "test_step", lambda self, batch: logits.append(step(self, batch)) or logits[-1])
    main(["test", str(runs / method), "--trainer.accelerator=cpu"])
    model = cl_lightning.load(runs / method, "cpu")
    torch.testing.assert_close(model.probabilities(runs / "test"), torch.cat(logits).softmax(1), atol=2e-3, rtol=0)
    found = model.predict(runs / "test")
    right = [Path(path).parent.name == label for path, label, _ in found]
    assert (len(right), 100 * np.mean(right)) == (36, pytest.approx(toys.results_of(runs / method)["last"]))
    model.export("out")
    assert cl_lightning.load("out", "cpu").predict(runs / "test") == found
    assert sorted(path.name for path in Path("out").iterdir()) == ["model.json", "model.safetensors"]


def test_the_fmm_predicts_as_open_clip_with_the_runs_weights(runs, toy_clip):
    clip, transform = open_clip.create_model_from_pretrained(toy_clip)
    path, weights = runs / "test" / "007" / "0.jpg", toys.weights_of(runs / "hdsd")
    feature = (weights["fmm.fixed"] + weights["fmm.general"] / 2) @ clip.encode_image(
        transform(Image.open(path).resize((32, 32)))[None]
    )[0]
    expected = (100 * weights["text"] @ feature / feature.norm()).softmax(0)
    torch.testing.assert_close(cl_lightning.load(runs / "hdsd").probabilities(path)[0], expected, atol=0.03, rtol=0)


@pytest.mark.parametrize("method", METHODS[:3])
def test_a_prediction_is_the_same_alone_and_in_any_company(runs, method, device):
    model, paths = cl_lightning.load(runs / method, str(device)), sorted((runs / "test").glob("*/*"))
    together = model.probabilities(paths)
    assert model.probabilities(paths[::-1]).flip(0).equal(together)
    assert torch.cat([model.probabilities(path) for path in paths[::7]]).equal(together[::7])
    assert model.probabilities([Image.open(paths[5])] * 2).equal(together[[5, 5]])


def test_a_new_process_prints_csv_alone_and_loads_neither_lightning_nor_a_text_tower(runs):
    script = """if True:
        import sys, torch, cl_lightning.cli
        build = torch.nn.Embedding.__init__
        def without_a_vocabulary(self, words, *rest, **more):
            assert words < 9
            build(self, words, *rest, **more)
        torch.nn.Embedding.__init__ = without_a_vocabulary
        cl_lightning.cli.main(sys.argv[1:])
        assert "lightning" not in sys.modules
    """
    command = [sys.executable, "-c", script, "predict", runs / "deep head", runs / "test", "--top_k=2"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert (done.returncode, done.stderr) == (0, "")
    header, *rows = csv.reader(io.StringIO(done.stdout))
    expected = cl_lightning.load(runs / "deep head").predict(runs / "test", top_k=2)
    assert header == ["path", "label", "probability"]
    assert rows == [[path, label.replace("=", "'="), f"{p:.6f}"] for path, label, p in expected]
    assert all(
        first.probability >= second.probability for first, second in zip(expected[::2], expected[1::2], strict=True)
    )


def test_unreadable_images_are_listed_after_the_others_are_predicted(runs, capsys):
    folder = shutil.copytree(runs / "test" / "犬", "mixed")
    Path("mixed/3.jpg").write_text("no image")
    Path("mixed/5.jpg").write_bytes(Path("mixed/5.jpg").read_bytes()[:-200])
    Path("mixed/1.jpg").rename("mixed/1\x1b[2J.jpg")
    with pytest.raises(SystemExit, match=r"\(2\):\n  mixed/3.jpg: not an image\n  mixed/5.jpg: "):
        predict(capsys, runs / "hdsd", folder, "--format=json")
    rows = json.loads(capsys.readouterr().out)
    assert (len(rows), list(rows[0]), rows[1]["path"]) == (7, ["path", "label", "probability"], "mixed/1\x1b[2J.jpg")
    assert "\x1b" not in predict(capsys, runs / "hdsd", "mixed/1\x1b[2J.jpg")


def test_predictions_come_before_the_later_images_are_read(runs):
    paths = [shutil.copy(runs / "test" / "007" / "0.jpg", name) for name in ("first.jpg", "last.jpg")]
    stream = cl_lightning.load(runs / "hdsd", "cpu").stream([paths[0]] * 500 * torch.get_num_threads() + [paths[1]])
    next(stream)
    Path("last.jpg").unlink()
    with pytest.raises(InputError, match=r"last\.jpg"):
        list(stream)


@pytest.mark.parametrize("method", METHODS[:2])
def test_onnx_gives_the_same_probabilities_from_pixels(runs, method):
    main(["export", str(runs / method), "--out=out", "--format=onnx"])
    session = onnxruntime.InferenceSession("out/model.onnx")
    pictures = [toys.photograph(seed, (32, 32)) for seed in range(5)]
    model = cl_lightning.load("out")
    for count in (1, 5):
        (found,) = session.run(None, {"pixels": np.stack(pictures[:count]).transpose(0, 3, 1, 2)})
        torch.testing.assert_close(torch.from_numpy(found), model.probabilities(pictures[:count]), atol=0.03, rtol=0)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == model.classes
    assert str(Path(cl_lightning.__file__).parent).encode() not in Path("out/model.onnx").read_bytes()


def test_the_documented_onnx_example_sees_what_predict_sees(runs):
    page = (toys.ROOT / "docs/own-images.md").read_text()
    (example,) = (code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "onnxruntime" in code)
    assert "torch" not in example
    main(["export", str(runs / "hdsd"), "--out=onnx", "--format=onnx"])
    (turned := Image.Exif())[0x0112] = 6
    for size in ((200, 50), (60, 200), (90, 70)):
        toys.photograph(0, size).save("cat.jpg", exif=turned)
        exec(example, found := {})
        assert np.array_equal(found["picture"], whole(FileImage("cat.jpg").open(), (32, 32)))
        assert found["label"] == cl_lightning.load("onnx").predict("cat.jpg")[0].label


def test_weights_may_move_but_not_change(tmp_path, runs, monkeypatch):
    toys.write_clip(tmp_path / "clip")
    toys.fit_folder(runs / "train", "run", "local-dir:clip")
    monkeypatch.chdir(runs)
    expected = cl_lightning.load(tmp_path / "run").predict("test")
    moved = (tmp_path / "clip").rename(tmp_path / "moved")
    assert cl_lightning.load(tmp_path / "run", weights=moved).predict("test") == expected
    more = toys.write_images(tmp_path / "more", ["yak"], 2, seed=2)
    assert cl_lightning.load(tmp_path / "run", weights=moved).learn(more, tmp_path / "next").classes[-1] == "yak"
    run = str(tmp_path / "run")
    with pytest.raises(SystemExit, match="pass a copy as --weights"):
        main(["test", run])
    main(["test", run, f"--weights={moved}"])
    main(["learn", run, str(more), f"--run_dir={tmp_path / 'last'}", f"--weights={moved}"])
    assert cl_lightning.load(tmp_path / "last").predict("test") == cl_lightning.load(tmp_path / "next").predict("test")
    toys.write_clip(tmp_path / "clip", seed=1)
    shutil.rmtree(cache_folder())  # which holds the right ones, packed
    with pytest.raises(InputError, match="learnt on other weights"):
        cl_lightning.load(tmp_path / "run").predict("test")


def test_a_copy_of_published_weights_keeps_their_activation():
    Path("copy.safetensors").touch()
    moved = ClipWeights("ViT-B-16", "openai").moved_to(Path("copy.safetensors"))
    assert ClipWeights(**moved)._options == ClipWeights("ViT-B-16", "openai")._options


def test_numbers_in_an_exports_classes_are_names(runs, capsys):
    cl_lightning.load(runs / "hdsd").export("out")
    description = json.loads(Path("out/model.json").read_text())
    Path("out/model.json").write_text(json.dumps(description | {"classes": [7, 8, 9, 10]}))
    assert predict(capsys, "out", runs / "test/007/0.jpg", "--top_k=4").count(",10,") == 1
    for classes in ("abcd", [1.5, 2, 3, 4], [None, "a", "b", "c"], [1, "1", 2, 3], ["a", "a", "b", "c", "d"]):
        Path("out/model.json").write_text(json.dumps(description | {"classes": classes}))
        with pytest.raises(InputError, match=r"model\.json .*`classes` must"):
            cl_lightning.load("out")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("verb", ["predict", "report"])
def test_output_to_a_full_disk_gets_one_line(runs, verb):
    command = [sys.executable, "-m", "cl_lightning", verb, runs / "hdsd", *[runs / "test"] * (verb == "predict")]
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "cl-lightning: cannot write the output: No space left on device\n")


def test_bad_input_is_refused_with_nothing_on_standard_output(runs, capsys):
    for name in ("out", "cut", "newer", "short"):
        main(["export", str(runs / "hdsd"), f"--out={name}"])
    Path("cut/model.safetensors").write_bytes(Path("out/model.safetensors").read_bytes()[:-1] + b"\1")
    description = json.loads(Path("out/model.json").read_text())
    Path("newer/model.json").write_text(json.dumps(description | {"format_version": 99}))
    Path("short/model.json").write_text(json.dumps(description | {"classes": NAMES[1:]}))
    Path("empty").mkdir()
    capsys.readouterr()
    for arguments, message in [
        (["predict", "cut", runs / "test"], "model.safetensors is damaged"),
        (["predict", "newer", runs / "test"], "upgrade"),
        (["predict", "short", runs / "test"], "must list 4 different names"),
        (["predict", "empty", runs / "test"], "not a run folder"),
        (["predict", "out", "empty"], "holds no images"),
        (["predict", "out", runs / "test", "absent.jpg"], "no file or folder absent.jpg"),
        (["predict", "out", runs / "test", "--top_k=0"], "at least 1"),
        (["predict", "out", runs / "test", "--device=abacus"], "cannot use the device"),
        (["predict", "out", runs / "test", "--weights=empty"], "other weights"),
        (["export", runs / "hdsd", "--out=out"], "there already"),
        (["export", runs / "vim", "--out=empty", "--format=onnx"], "safetensors only"),
    ]:
        with pytest.raises(SystemExit, match=message):
            main(list(map(str, arguments)))
        assert capsys.readouterr().out == ""
    assert not list(Path("empty").iterdir())


@pytest.mark.parametrize("run", sorted(STORED.glob("*/run")), ids=lambda run: run.parent.name)
def test_a_stored_run_of_each_format_exports(run):
    cl_lightning.load(run).export("out")
    assert StoredModel.read(Path("out")).description["classes"] == toys.results_of(run)["classes"]


def test_a_stored_export_of_each_format_predicts_as_it_did():
    for folder in STORED.glob("*/export"):
        expected = json.loads((folder.parent / "probabilities.json").read_text())
        found = cl_lightning.load(folder, "cpu").probabilities(Image.linear_gradient("L"))
        assert found[0].tolist() == pytest.approx(expected, abs=1e-4)
    assert expected


def test_a_stored_deep_head_exports_and_learns_on(tmp_path):
    toys.write_features(tmp_path / "new", ["class 0", "ant"], train=7, seed=1)
    assert cl_lightning.load(STORED / "v2/run", "cpu").learn("new").classes[-1] == "ant"


def test_features_with_inner_tokens_give_the_images_head(runs, toy_clip):
    flags = [f"--data.root={runs / 'train'}", f"--model.encoder.model={toy_clip}", "--trainer.accelerator=cpu"]
    main(["encode", "--config", "folder.yaml", "--out=features", *flags])
    main(["encode", "--config", "base/hdsd.yaml", "--out=final", *flags])
    chosen = ("--model.head.tokens=[mean_8]", "--model.learn_held_out=false")
    reported = toys.fit_folder(runs / "train", "a", toy_clip, *chosen)
    toys.fit_folder("features", "b", toy_clip, *chosen)
    torch.testing.assert_close(*(StoredModel.read(Path(run)).tensors for run in "ab"))
    assert verbs.test(Path("a"), ["--data.root=features"]).matrix == reported["accuracy_matrix"]
    with pytest.raises(SystemExit, match=r"reads the encoder's 'mean_2', which .*final lacks"):
        main(["test", "a", "--data.root=final"])
    toys.fit_folder("final", "c", toy_clip)
    assert StoredModel.read(Path("c")).description["outputs"] == {"features": toys.WIDTH}
