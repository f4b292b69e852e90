"""Each mistake gets one line, before any image is encoded or any step is taken, and leaves no run folder."""

import os
import struct
from pathlib import Path

import processes
import pytest
import torch
import toys
from PIL import Image

from cl_lightning.cli import main
from cl_lightning.data.images import decode
from cl_lightning.encoders.tower import Tower
from cl_lightning.tasks import TaskModule

PHOTOS = "--config base/hdsd --data.root photos"
MISTAKES = {
    "--config base/hdsd": "Pass --data.root",
    "--config imnet100_b0inc10.yaml": "ROOT/train/n01440764/*.JPEG and ROOT/val/n01440764/*.JPEG",
    "--config base/hdsd --data.root absent": "absent is not a folder",
    "--config base/hdsd --data.root photos/train/cat": "holds no class folders",
    "--config cifar100_b0inc10 --data.root photos": "lacks 100 of the 100 classes",
    "--config digts.yaml": "Did you mean digits.yaml?",
    "--config typo.yaml": "typo.yaml. Did you mean mechanisms.fusion.quantile?",
    "--config digits --data.incremnt 3": "no setting data.incremnt. Did you mean data.increment?",
    "--config digits --model.epoch 3": "Did you mean model.epochs?",
    "--config digits --model.encoder.pretraned=x": "Did you mean model.encoder.pretrained?",
    "--config digits --trainer.device=2": "Did you mean trainer.devices?",
    "--config digits --trainer.accumulate_grad_batches=0": "must be at least 1",
    "--config digits --model.encoder.model null": "model.encoder.model: it cannot be null",
    "--config digits --model.lr null": "bad setting model.lr",
    "--config digits --data.batch_size null": "bad setting data.batch_size",
    "--config vim_digits --model.augmentation.flip=null": "model.augmentation.flip: it cannot be null",
    "--config digits --increment=3": "Did you mean data.increment?",
    "--config digits --mechanisms.fusoin.quantile=1": "Did you mean mechanisms.fusion.quantile?",
    "--config vim_digits --model.augmentation.flp=1": "Did you mean model.augmentation.flip?",
    f"{PHOTOS} --data.class_order=[cat,cat]": "repeated: 'cat'; missing: 'dog'",
    f"{PHOTOS} --data.class_order=order.txt": "order.txt must list each of the 2 classes once (unknown: 'cow'",
    f"{PHOTOS} --data.class_order=natrual": "is no file, [list] or seed, nor `natural`",
    "--config base/hdsd --data.root more_in_test": "train lacks: 'dog'",
    "--config base/hdsd --data.root more_in_train": "test lacks: 'dog'",
    "--config base/hdsd --data.root empty": "no training images of 'dog'",
    "--config base/hdsd --data.root features --model.encoder.model ViT-B-32": "come from another encoder",
    "--config digits --model.head SimpleCil": "Put base/frozen.yaml before it",
    "--config ranpac --config digits": "ranpac is an overlay, and digits would undo it",
    "--config digits --config inf_ssm": "an overlay for another backbone?",
    "--config vim_digits --config deep_head": "an overlay for another backbone?",
    "--config vim_digits --mechanisms.hlm Hlm": "Hlm works on a ClipModule, not a VimModule",
    f"{PHOTOS} --mechanisms.ewc Ewc": "Ewc works on a FineTuneModule, not a ClipModule",
}


@pytest.fixture
def _mistakes(monkeypatch):
    toys.write_images(Path("photos"), ["train/cat", "train/dog", "test/cat", "test/dog"], 1)
    toys.write_images(Path("more_in_test"), ["train/cat", "test/cat", "test/dog"], 1)
    toys.write_images(Path("more_in_train"), ["train/cat", "train/dog", "test/cat"], 1)
    (toys.write_images(Path("empty"), ["cat"], 2) / "dog").mkdir()
    toys.write_features(Path("features"))
    Path("typo.yaml").write_text("extends: digits\nmechanisms: {fusion: {quantil: 1}}")
    Path("order.txt").write_text("cat\ncow")
    monkeypatch.delattr(Tower, "run_over")
    monkeypatch.setattr(TaskModule, "training_step", lambda module, batch: pytest.fail("it trained"))


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main(arguments)
    assert (capsys.readouterr().err, len(exit.value.code.splitlines()), Path("runs").exists()) == ("", 1, False)
    return exit.value.code


@pytest.mark.usefixtures("_mistakes")
@pytest.mark.parametrize("command", MISTAKES)
def test_a_mistake(command, capsys):
    assert MISTAKES[command] in refusal(capsys, "fit", *command.split())


def test_weights_without_a_network(tmp_path):
    port = os.environ["MASTER_PORT"]  # which is reserved for this test, and on which nothing listens
    closed = {"HF_HOME": tmp_path / "hub", "HF_ENDPOINT": f"http://127.0.0.1:{port}"}
    script = "import time; time.sleep = lambda seconds: None; from cl_lightning.cli import main; main()"
    done = toys.python("-c", script, "fit", "--config=digits", **closed)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert "Without a network, pass a copy as --weights" in done.stderr


@pytest.mark.parametrize("damage", ["cut short", "one bit of a weight", "empty"])
def test_a_damaged_checkpoint_is_refused_and_kept(damage, features, run, capsys):
    toys.fit(features, run)
    content = bytearray((run / "last.ckpt").read_bytes())
    content[content.index(toys.weights_of(run)["fmm.general"].numpy().tobytes())] ^= damage.startswith("one")
    (run / "last.ckpt").write_bytes(content := content[: {"cut short": -500, "empty": 0}.get(damage)])
    capsys.readouterr()
    for arguments in (toys.fit_arguments(features, run), ["test", str(run)], ["export", str(run), "--out=model"]):
        assert "last.ckpt is not a checkpoint of cl-lightning, or is damaged" in refusal(capsys, *arguments)
    assert (run / "last.ckpt").read_bytes() == content


def test_an_image_that_a_loader_process_no_longer_finds(run):
    photos = toys.write_images(Path("photos"), ["cat", "dog"], 3)
    toys.photograph(0, (60, 60)).save(large := photos / "cat" / "large.jpg")
    command = toys.vim_arguments(run, f"--data.root={photos}", "--data.benchmark=null", "--data.workers=1")
    (ended,) = processes.run(command, faults={0: ("cl_lightning.vim:VimModule.on_fit_start", 1, large.unlink)})
    assert "Traceback" not in ended.err
    assert f"cl-lightning: cannot read {large.absolute()} any more" in ended.err


def png_header(width, height):
    """A file that states its size and holds no pixels, so that only a refusal before decoding can name the size."""
    return toys.png_of(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0), b"IDAT")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("size", "message"),
    [((2**14, 2**13 + 1), "16,384 × 8,193 pixels"), ((10**5, 10**5), "134,217,728"), ((2, 2001), "1,000 to 1")],
)
def test_an_image_past_the_limits_is_refused_by_its_header(size, message, toy_clip, run):
    (toys.write_images(Path("photos"), ["cat", "dog"], 2) / "cat" / "big.png").write_bytes(png_header(*size))
    with pytest.raises(SystemExit, match=f"big.png: .*{message}"):
        toys.fit("photos", run, f"--model.encoder.model={toy_clip}")


def test_an_image_at_the_limit_is_read():
    Image.new("L", (2, 2000)).save("strip.png")
    assert decode(Path("strip.png").read_bytes()).size == (2, 2000)


@pytest.mark.parametrize(("classes", "configs", "limit"), [(10_001, [], "10,000"), (2001, ["deep_head"], "2,000")])
def test_too_many_classes_are_refused(classes, configs, limit, capsys):
    root = toys.write_features(Path("features"), classes, train=1, test=1)
    message = refusal(capsys, *toys.fit_arguments(root, "runs/many", "--data.increment=null", configs=configs))
    assert f"There are {classes:,} classes" in message
    assert limit in message


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_files_as_windows_saves_them_give_the_same_run(encoding, toy_clip):
    photos = toys.write_images(Path("photos"), ["cat", "crème brûlée", "007"], 3)
    listed = [[f"{folder.name}/{n}.jpg" for folder in photos.iterdir() for n in numbers] for numbers in ((0, 2), (1,))]
    files = {
        "own.yaml": ["data:", "  split_file: split.txt", "  class_order: order.txt", "model:", "  lr: 0.01"],
        "split.txt": ["train", *listed[0], "test", *listed[1]],
        "order.txt": ["crème brûlée", "007", "cat"],
    }
    for run, (end, its_encoding) in {"clean": ("\n", "utf-8"), "messy": (" \t\r\n \r\n  ", encoding)}.items():
        for name, lines in files.items():
            Path(name).write_bytes(end.join(["", *lines, ""]).encode(its_encoding))
        results = toys.fit(photos, Path(run), f"--model.encoder.model={toy_clip}", configs=["own.yaml"])
        assert (results["classes"], results["test_counts"]) == (files["order.txt"], [2, 1])
    torch.testing.assert_close(toys.weights_of(Path("messy")), toys.weights_of(Path("clean")), rtol=0, atol=0)
