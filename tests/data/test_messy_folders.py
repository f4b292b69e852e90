import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from PIL import Image

import cl_lightning
from cl_lightning.cli import main
from cl_lightning.data import images
from cl_lightning.data.sources.folders import read_folders

NAMES = ["007", "crème brûlée", "犬"]


def turned(picture, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture.rotate(90, expand=True).save(path, "PNG", exif=exif)


def see_through(picture, path):
    pixels = np.array(picture.convert("RGBA"))
    pixels[(pixels == 255).all(2)] = 0
    Image.fromarray(pixels).save(path)


# Each way loses nothing of a grey picture.
WAYS = {
    "upper.PNG": lambda picture, path: picture.save(path),
    "misnamed.JPG": lambda picture, path: picture.save(path, "PNG"),
    "no suffix": lambda picture, path: picture.save(path, "PNG"),
    "trip/day 2/a.webp": lambda picture, path: picture.save(path, lossless=True),
    "b.bmp": lambda picture, path: picture.save(path),
    "c.gif": lambda picture, path: picture.convert("L").save(path),
    "cmyk.tiff": lambda picture, path: picture.convert("CMYK").save(path),
    "grey.png": lambda picture, path: picture.convert("L").save(path),
    "palette.png": lambda picture, path: picture.convert("L").convert("P").save(path),
    "deep.tif": lambda picture, path: Image.fromarray(np.asarray(picture)[..., 0].astype(np.uint16) * 257).save(path),
    "transparent.png": see_through,
    "turned.png": turned,
}


def test_a_folder_as_people_keep_it_gives_the_clean_ones_model(toy_clip, caplog):
    for number, (split, kept_split) in enumerate((("train", "Train"), ("test", "valid"))):
        for label, name in enumerate(NAMES):
            clean, kept = Path("clean", split, name), Path("kept", kept_split, unicodedata.normalize("NFD", name))
            clean.mkdir(parents=True)
            for index, way in enumerate(sorted(WAYS)):
                picture = toys.photograph(1000 * number + 100 * label + index).convert("L").convert("RGB")
                picture.paste("white", (0, 0, 9, 9))
                picture.save(clean / f"{index:02}.png")
                (kept / way).parent.mkdir(parents=True, exist_ok=True)
                WAYS[way](picture, kept / way)
            for litter in (".DS_Store", "._x.jpg", "Thumbs.db", "__MACOSX/._y.jpg", ".ipynb_checkpoints/z.png"):
                for folder in (kept, *kept.parents[:2]):
                    (folder / litter).parent.mkdir(exist_ok=True)
                    (folder / litter).write_text("litter")
    Path("kept/Train/犬").rename("elsewhere")
    for link, target in (("Train/犬", "elsewhere"), ("Train/007/up", "kept"), ("Train/007/zz", "kept/Train/007/trip")):
        Path("kept", link).symlink_to(Path(target).absolute())
    clean, kept = (toys.fit_folder(name, f"{name}_run", toy_clip) for name in ("clean", "kept"))
    assert (kept["classes"], kept["test_counts"], kept["last"]) == (NAMES, [36], clean["last"])
    found = [
        cl_lightning.load(f"{name}_run").probabilities(f"{name}/{split}")
        for name, split in (("clean", "test"), ("kept", "valid"))
    ]
    torch.testing.assert_close(*found, atol=0, rtol=0)
    assert not caplog.records


def test_it_scores_on_a_share_says_so_and_then_learns_from_it(toy_clip, capsys):
    toys.write_images(Path("photos"), ["many"], 60)
    toys.write_images(Path("photos"), ["one"], 1, seed=1)
    main(["fit", "--config", "folder.yaml", "--data.root", "photos/", f"--model.encoder.model={toy_clip}"])
    shown, run = capsys.readouterr().out, Path("runs/folder_photos_seed0")
    assert "on 12 held-out images" in shown
    assert "has since learnt from those images too" in shown
    assert "Not scored, for want of images (1): 'one'" in shown
    assert torch.load(run / "last.ckpt")["head"]["counts"] == [60, 1]
    main(["test", str(run)])
    assert "has learnt from these images since" in capsys.readouterr().out


@pytest.mark.parametrize("flag", ["--data.root=split", "--data.validation_share=0.3"])
def test_test_and_validation_images_are_never_learnt(toy_clip, flag):
    for seed, split in enumerate(("train", "test")):
        toys.write_images(Path("split", split), NAMES, 10, seed=seed)
    toys.fit_folder("split/train", "run", toy_clip, flag)
    assert torch.load("run/last.ckpt")["head"]["counts"] == [10 if "root" in flag else 6] * 3


def test_one_image_a_class_makes_a_model_with_no_score(toy_clip, capsys):
    assert toys.fit_folder(toys.write_images(Path("photos"), NAMES, 1), "run", toy_clip)["last"] is None
    assert cl_lightning.load("run").probabilities("photos").sum(1).tolist() == pytest.approx([1] * 3)
    assert "Nothing was scored" in capsys.readouterr().out


def test_unreadable_images_of_all_splits_are_listed_before_any_is_encoded(toy_clip, monkeypatch):
    for split in ("train", "test"):
        toys.write_images(Path("photos", split), NAMES, 3)
    bad = [
        Path("photos", name).absolute()
        for name in ("test/007/1.jpg", "train/007/0.jpg", "train/犬/1.jpg", "train/犬/x.png")
    ]
    bad[0].write_bytes(bad[0].read_bytes()[:-200])
    bad[1].write_bytes(b"")
    Image.new("F", (9, 9)).save(bad[2], "TIFF")
    bad[3].symlink_to("nowhere")
    monkeypatch.delattr("cl_lightning.encoders.table._encode")
    with pytest.raises(SystemExit) as error:
        toys.fit_folder("photos", "run", toy_clip)
    assert [line.strip().partition(":")[0] for line in str(error.value).splitlines()[1:]] == list(map(str, bad))


def test_whatever_is_left_out_is_named(caplog):
    for split in ("train", "valid", "test"):
        toys.write_images(Path("photos", split), NAMES, 1)
    for index in range(20):
        Path(f"photos/train/007/{index}.txt").touch()
    toys.photograph(0).save("photos/train/007/raw.nef", "TIFF")
    shutil.copy("photos/train/007/0.jpg", "photos/stray.jpg")
    Path("photos/train/unplugged").symlink_to("nowhere")
    for folder in ("photos", "photos/train/007"):
        Path(folder, "itself").symlink_to("itself")
    assert len(read_folders(Path("photos")).train) == 3
    for name in ("'valid'", "raw.nef", "stray.jpg", "unplugged", "007/itself", "0.txt", "and 15 more"):
        assert name in caplog.text


def test_the_working_folder_can_be_the_root_of_its_own_runs_and_exports(toy_clip):
    toys.write_images(Path(), ["cat", "dog"], 3)
    fit = ["fit", "--config=folder", "--data.root=.", f"--model.encoder.model={toy_clip}"]
    main(fit)
    (run,) = Path("runs").iterdir()
    main(["export", str(run), "--out=model"])
    main(["report", "runs", "--out=reports/all.csv"])
    main([*fit, "--run_dir=second"])
    assert toys.results_of(run)["classes"] == toys.results_of(Path("second"))["classes"] == ["cat", "dog"]
    toys.write_images(Path(), ["runs"], 3, seed=1)
    assert read_folders(Path()).classes == ["cat", "dog", "runs"]


def test_heic_works_or_names_its_extra(monkeypatch):
    picture = toys.photograph(0, (64, 64))
    picture.save("a.HEIC", quality=95)
    image = images.FileImage("a.HEIC")
    assert images.is_image("a.HEIC")
    assert np.abs(np.asarray(image.open()).astype(int) - picture).mean() < 5
    monkeypatch.setattr(images, "FORMATS", images.FORMATS[:-1])
    with pytest.raises(ValueError, match=r"cl-lightning\[heic\]"):
        image.open()
