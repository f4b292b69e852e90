import shutil
from io import BytesIO
from pathlib import Path

import numpy as np
import processes
import pytest
import torch
import toys
from PIL import Image, ImageDraw, ImageEnhance

import cl_lightning
from cl_lightning.cli import main
from cl_lightning.data import TaskDataModule, scenes
from cl_lightning.data.classes import Benchmark
from cl_lightning.data.images import FileImage
from cl_lightning.heads.deep import MOST_FRAMES, by_scene
from cl_lightning.runs import verbs
from cl_lightning.utils.errors import InputError

PETS = ("cat", "dog")


def picture(seed):
    """Smooth noise, whose label can only be remembered."""
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(9, 9, 3), dtype=np.uint8)).resize((96, 96))


def recompressed(image):
    image.save(file := BytesIO(), "JPEG", quality=40)
    return Image.open(file)


VARIANTS = (
    lambda image: image,
    lambda image: image.crop((3, 2, 96, 94)),
    lambda image: recompressed(image.resize((50, 50))),
    lambda image: ImageEnhance.Brightness(image.rotate(2, Image.BICUBIC).crop((2, 2, 94, 94))).enhance(0.8),
)


def save(image, *parts):
    Path(*parts).parent.mkdir(parents=True, exist_ok=True)
    image.save(Path(*parts))


def write(root, numbers, variants=1):
    for n in numbers:
        for k, variant in enumerate(VARIANTS[:variants]):
            save(variant(picture(n)), root, PETS[n % 2], f"{n}_{k}.png")
    return Path(root)


def ready(root, **settings):
    (data := TaskDataModule(Path(root), **settings)).setup("fit")
    return data


def numbers_in(samples):
    return [int(Path(image.path).name.partition("_")[0]) for image in samples.items]


def counts(run):
    return torch.load(Path(run, "last.ckpt"))["head"]["counts"]


def test_copies_give_the_model_and_the_score_of_one_each(toy_clip, capsys):
    for path in [*shutil.copytree(write("one", range(24)), Path("many")).glob("*/*")]:
        shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
        save(Image.open(path), path.parent, "backup", path.with_suffix(".bmp").name)
    one, many = (toys.fit_folder(root, f"{root}_run", toy_clip) for root in ("one", "many"))
    assert (many["last"], many["provenance"]["split_hash"]) == (one["last"], one["provenance"]["split_hash"])
    assert "Left out 48 copies" in capsys.readouterr().out
    fresh = [picture(n) for n in range(50, 60)]
    assert torch.equal(*(cl_lightning.load(run).probabilities(fresh) for run in ("one_run", "many_run")))


def test_pictures_that_share_only_their_thumbnail_are_not_identical():
    stripes = np.tile(np.uint8([0, 255]), (1024, 512))
    for n, pixels in enumerate((stripes, stripes.T)):
        save(Image.fromarray(pixels), "photos", PETS[n], "stripes.jpg")
    assert len(ready("photos").train) == 2


@pytest.mark.parametrize("settings", [{}, {"validation_share": 0.3, "selection_share": 0.3}])
def test_a_scene_stays_on_one_side_of_every_split(settings):
    splits = ready(write("photos", range(30), variants=4), **settings).splits
    sides = [numbers_in(part) for part in (splits.train, splits.selection, splits.scored)]
    assert all(side.count(n) == 4 for side in sides for n in side)
    assert (splits.findings.near_identical, len(splits.scored)) == (120, 24)


def test_a_capped_run_reads_only_its_own_images_and_scores_no_repeat(monkeypatch):
    read, content = set(), FileImage.content
    monkeypatch.setattr(FileImage, "content", lambda image: read.add(image) or content(image))
    data = ready(write("photos", range(10), variants=4), images_per_class=3)
    assert not {*numbers_in(data.train)} & {*numbers_in(data.scored)}
    assert (len(read), len(data.train), data.splits.findings.test_repeats > 0) == (12, 6, True)


def test_bursts_make_the_deep_head_no_surer_than_single_photos(toy_clip):
    for root, variants in (("single", 1), ("bursts", 4)):
        results = toys.fit_folder(write(root, range(40), variants), f"{root}_run", toy_clip)
        assert (results["coverage"]["scenes"], counts(f"{root}_run")) == (8, [20, 20])


def test_a_long_scene_counts_as_several_images():
    rows, numbers = torch.randn(2 * MOST_FRAMES + 1, 3), torch.tensor([7] * 2 * MOST_FRAMES + [9])
    torch.testing.assert_close(by_scene(rows, numbers), torch.stack([part.mean(0) for part in rows.split(MOST_FRAMES)]))


def test_test_images_that_repeat_training_images_are_counted_and_not_scored(toy_clip, capsys):
    write("photos/train", range(12))
    write("photos/test", range(4), variants=4)
    write("photos/test", range(100, 106))
    results = toys.fit_folder("photos", "run", toy_clip)
    assert (results["test_counts"], results["provenance"]["duplicates"]["test_repeats"]) == ([6], 16)
    assert "Left 16 test images out of the score" in capsys.readouterr().out
    assert verbs.test(Path("run"), []).counts == [6]
    main(["learn", "run", str(write("new", range(200, 204))), "--run_dir=more"])
    assert verbs.test(Path("more"), ["--data.root=photos/test"]).counts == [6, 0]
    assert len(ready("photos", duplicates="identical").scored) == 18


def test_test_leaves_out_only_repeats_of_what_the_model_learnt(toy_clip):
    toys.fit_folder(write("photos/train", range(6)), "run", toy_clip)
    write("photos/train", [50])
    for n in (1, 50):
        save(VARIANTS[1](picture(n)), "photos/test", PETS[n % 2], "near.png")
    assert verbs.test(Path("run"), ["--data.root=photos"]).counts == [1]


def test_an_image_in_two_classes_is_named_and_learnt_as_neither(toy_clip, caplog):
    write("photos", range(12))
    shutil.copy("photos/cat/0_0.png", "photos/dog/also.png")
    save(picture(1), "photos/cat/1.bmp")
    found = toys.fit_folder("photos", "run", toy_clip)["provenance"]["duplicates"]["in_two_classes"]
    assert [[Path(file).name for file in files] for files in found] == [["0_0.png", "also.png"], ["1.bmp", "1_0.png"]]
    assert counts("run") == [5, 5]
    assert all(file in caplog.text for files in found for file in files)
    shutil.copytree("photos/cat", "photos/kitten")
    with pytest.raises(InputError, match="no training images of 'cat', 'kitten', but for those that"):
        len(ready("photos").train)


def test_a_benchmark_keeps_its_images_and_states_the_count(toy_clip, capsys):
    names = Benchmark.load("cifar100").names
    shutil.copytree(toys.write_images(Path("cifar/train"), names, 1), "cifar/test")
    shutil.copy("cifar/train/bee/0.jpg", "cifar/train/bee/1.jpg")
    flags = ["--data.benchmark=cifar100", "--data.increment=100", f"--model.encoder.model={toy_clip}"]
    results = toys.fit("cifar", Path("run"), *flags)
    assert (results["test_counts"], "framing" in results["provenance"]["weights"]) == ([100], False)
    assert "another image (1), test images that repeat a training image (100)" in capsys.readouterr().out


def test_copies_that_are_kept_are_counted_across_a_held_out_split():
    for path in [*write("photos", range(20)).glob("*/*")]:
        shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
    data = ready("photos", duplicates="keep")
    assert data.splits.findings.test_repeats == sum(n in numbers_in(data.train) for n in numbers_in(data.scored)) > 0


def test_a_fixed_camera_does_not_make_a_class_one_scene():
    random = np.random.default_rng(0)
    for n in range(40):
        frame = Image.fromarray((np.asarray(picture(0)) + random.normal(0, 4, (96, 96, 3))).clip(0, 255).astype("u1"))
        if n % 2:
            ImageDraw.Draw(frame).line([*random.integers(40, 46, 4).tolist()], "black")
        save(frame, "parts", ("good", "scratched")[n % 2], f"{n}.png")
    assert ready("parts").scored.labels.bincount(minlength=2).min() >= 3


def test_a_mislabelled_copy_does_not_hide_the_others():
    write("photos", range(30), variants=3)
    for n in range(30):
        save(picture(n).resize((80, 80)), "photos/misc", f"{100 + n}_0.png")
    data = ready("photos")
    assert not {*numbers_in(data.train)} & {*numbers_in(data.scored)}


def test_a_class_of_one_scene_is_learnt_and_not_scored(toy_clip, capsys):
    write("photos", [0], variants=4)
    write("photos", range(1, 11, 2))
    assert toys.fit_folder("photos", "run", toy_clip)["coverage"]["scored_classes"] == 1
    assert "Not scored, for want of images (1): 'cat'" in capsys.readouterr().out


def test_a_large_class_is_searched_in_parts_and_long_bursts_join_up(monkeypatch):
    monkeypatch.setattr(scenes, "LEAF", 32)
    monkeypatch.setattr(scenes, "TREES", 16)
    frames = [(n, VARIANTS[k % 4](picture(n))) for n in range(80) for k in range(24 if n < 3 else 2)]
    thumbnails = torch.from_numpy(np.stack([scenes.thumbnail(frame) for _, frame in frames]))
    truth, found = torch.tensor([n for n, _ in frames]), scenes.find_scenes(thumbnails, torch.zeros(len(frames)).long())
    assert (truth[:, None] == truth).equal(found[:, None] == found)


def test_blank_images_are_no_scene():
    blanks = torch.arange(0, 250, 50, dtype=torch.uint8)[:, None, None].expand(-1, scenes.SIDE, scenes.SIDE)
    assert len(scenes.find_scenes(blanks, torch.zeros(5).long()).unique()) == 5


def test_features_keep_the_scenes_of_their_images(toy_clip):
    photos = write("photos", range(30), variants=3)
    main(["encode", "-c", "folder", f"--data.root={photos}", f"--model.encoder.model={toy_clip}", "--out=features"])
    found = [ready(root, validation_share=0.3).describe()["split_hash"] for root in (photos, "features")]
    assert found[0] == found[1]


def test_a_warm_run_decodes_nothing_and_two_ranks_agree_with_one(toy_clip, monkeypatch):
    write("photos", range(20), variants=3)
    processes.succeed(toys.fit_arguments("photos", "two", f"--model.encoder.model={toy_clip}"), ranks=2)
    monkeypatch.delattr(FileImage, "open")
    one, two = toys.fit("photos", Path("one"), f"--model.encoder.model={toy_clip}"), toys.results_of(Path("two"))
    assert one["provenance"]["split_hash"] == two["provenance"]["split_hash"]


@pytest.mark.parametrize("change", ["renamed", "moved", "copied"])
def test_learn_refuses_images_that_the_model_has_under_another_label(change, toy_clip):
    toys.fit_folder(write("photos", range(8)), "run", toy_clip)
    write("photos", [20, 21])
    if change == "renamed":
        Path("photos/cat").rename("photos/kitten")
    else:
        (shutil.move if change == "moved" else shutil.copy)("photos/cat/2_0.png", "photos/dog/other name.png")
    with pytest.raises(SystemExit, match=r"(kitten/2_0|dog/other name)\.png: learnt as 'cat'"):
        main(["learn", "run", "photos", "--run_dir=more"])
    assert not Path("more").exists()


def test_images_and_their_features_are_known_as_the_same(toy_clip):
    toys.fit_folder(write("photos", range(10)), "run", toy_clip)
    encode = ["encode", "-c", "folder", "--data.root=photos", f"--model.encoder.model={toy_clip}"]
    main([*encode, "--out=same"])
    toys.fit_folder("same", "from_features", toy_clip)
    with pytest.raises(SystemExit, match="learnt all training images"):
        main(["learn", "run", "same"])
    Path("photos/cat").rename("photos/kitten")
    main([*encode, "--out=renamed"])
    for run, root in (("run", "renamed"), ("from_features", "photos")):
        with pytest.raises(SystemExit, match="learnt as 'cat'"):
            main(["learn", run, root])


def test_learn_scores_no_new_frame_of_a_learnt_scene(toy_clip):
    toys.fit_folder(write("photos", range(10)), "run", toy_clip)
    write("photos", range(10), variants=2)
    write("photos", [20, 22])
    main(["learn", "run", "photos", "--run_dir=more", "--data.test_share=0.9"])
    assert toys.results_of(Path("more"))["test_counts"] == [2, 0]


@pytest.mark.parametrize("flags", [[], ["--data.duplicates=keep"]])
def test_unreadable_images_can_be_skipped_and_are_listed(flags, toy_clip, caplog):
    clean = toys.fit_folder(write("photos", range(10)), "clean", toy_clip, *flags)
    for name in ("cat/empty.jpg", "dog/empty.jpg"):
        Path("photos", name).touch()
    with pytest.raises(SystemExit, match=r"pass --data\.skip_unreadable true \(2\)"):
        toys.fit_folder("photos", "run", toy_clip, *flags)
    provenance = toys.fit_folder("photos", "run", toy_clip, "--data.skip_unreadable=true", *flags)["provenance"]
    assert provenance["split_hash"] == clean["provenance"]["split_hash"]
    assert [line in caplog.text for line in provenance["duplicates"]["unreadable"]] == [True, True]
    assert verbs.test(Path("run"), []).counts == clean["test_counts"]
