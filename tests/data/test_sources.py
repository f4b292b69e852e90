import gc
import json
import multiprocessing
import pickle
import shutil
import tempfile
from io import BytesIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import toys
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torchvision.datasets import CIFAR100, cifar

import cl_lightning
from cl_lightning.data import TaskDataModule
from cl_lightning.data.classes import Benchmark
from cl_lightning.data.sources.roots import read_source
from cl_lightning.tasks import Scenario
from cl_lightning.utils.errors import InputError


def ready(root=None, stage="fit", **settings):
    (data := TaskDataModule(root, **settings)).setup(stage)
    return data


def folders_of(data, samples):
    """Map each class's name to the folders that its images lie in."""
    found = {}
    for label, image in zip(samples.labels, samples.items, strict=True):
        found.setdefault(data.scenario.classes[label], set()).add(image.path.split("/")[-2])
    return found


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train", "test"),
        ("Train", "valid"),
        ("train", "val"),
        ("seg_train", "eval set"),
        ("TrainImages", "TestImages"),
        ("trainset", "VALDATA"),
        ("seg_train/seg_train", "seg_test/seg_test"),
    ],
)
def test_split_class_folders(tmp_path, train, test):
    toys.write_images(tmp_path / train, ["dog", "cat", "train"], 3)
    toys.write_images(tmp_path / test, ["dog", "train"], 2, seed=1)
    (tmp_path / test / "cat").mkdir()
    data = ready(tmp_path, increment=2)
    assert data.scenario.classes == ("cat", "dog", "train")
    assert folders_of(data, data.scored) == {"dog": {"dog"}, "train": {"train"}}
    assert (len(data.train), len(data.scored)) == (9, 4)


def test_unsplit_folders_may_have_classes_called_train_and_test(tmp_path):
    data = ready(toys.write_images(tmp_path, ["bus", "dev board", "test", "train"], 5))
    assert data.scenario.classes == ("bus", "dev board", "test", "train")
    assert (len(data.train), len(data.scored)) == (16, 4)


def test_litter_is_passed_over_and_other_files_are_named(tmp_path, caplog):
    toys.write_images(tmp_path, ["a", "b", "b/nested", "__MACOSX", ".ipynb_checkpoints"], 2, suffix=".JPG")
    for name in (".DS_Store", "._0.JPG", "Thumbs.db", "notes.txt"):
        (tmp_path / "a" / name).write_text("no image")
    (tmp_path / "b" / "loop").symlink_to(tmp_path / "b")
    data = ready(tmp_path)
    assert (data.train + data.scored).labels.bincount().tolist() == [2, 4]
    assert "notes.txt" in caplog.text
    assert "Thumbs" not in caplog.text


def test_the_validation_split_comes_out_of_the_training_images(features):
    plain, data = ready(features), ready(features, validation_share=0.25)
    assert data.scored.labels.bincount().tolist() == [5] * 6
    assert sorted((data.train + data.scored).ids.tolist()) == sorted(plain.train.ids.tolist())
    assert data.describe()["scored_on"] == "validation"


def test_imagenet_100_is_picked_out_of_a_larger_imagenet(tmp_path):
    benchmark = Benchmark.load("imagenet100")
    for split in ("train", "val"):
        toys.write_images(tmp_path / split, [*benchmark.ids, "n02084071", "n15075141"], 1, suffix=".JPEG")
    toys.write_images(tmp_path, ["test"], 2)  # ImageNet's test images have no labels
    data = ready(tmp_path, benchmark="imagenet100")
    assert data.scenario.classes[:3] == tuple(benchmark.names[label] for label in (68, 56, 78))
    assert folders_of(data, data.train)["tench"] == folders_of(data, data.scored)["tench"] == {"n01440764"}
    assert (len(data.train), len(data.scored)) == (100, 100)
    shutil.rmtree(tmp_path / "train" / "n01440764")
    shutil.rmtree(tmp_path / "val" / "n01440764")
    with pytest.raises(InputError, match="lacks 1 of the 100 classes of imagenet100: 'n01440764'"):
        ready(tmp_path, benchmark="imagenet100")


def test_imagenet_r_splits_80_20_wherever_it_lies_or_by_a_list(tmp_path):
    ids = Benchmark.load("imagenet_r").ids
    root = toys.write_images(tmp_path / "imagenet-r", ids, 5)
    (root / "README.txt").write_text("as in the download")
    data = ready(root, benchmark="imagenet_r")
    assert (data.train.labels.bincount().tolist(), data.scored.labels.bincount().tolist()) == ([4] * 200, [1] * 200)
    before = data.describe()["split_hash"]
    moved = root.rename(tmp_path / "elsewhere")
    assert ready(moved, benchmark="imagenet_r", class_order=3).describe()["split_hash"] == before

    lines = ["train", *(f"{key}/{n}.jpg" for key in ids for n in (0, 1, 2)), "test", *(f"{key}/4.jpg" for key in ids)]
    (tmp_path / "list.txt").write_text("\n".join(lines))
    listed = ready(moved, benchmark="imagenet_r", split_file=tmp_path / "list.txt")
    assert {image.path[-5:] for image in listed.scored.items} == {"4.jpg"}
    assert (len(listed.train), folders_of(listed, listed.scored)["goldfish"]) == (600, {"n01443537"})


def test_imagenet_ids_become_distinct_names(tmp_path):
    data = ready(toys.write_images(tmp_path, ["n01440764", "n02084071", "n03773504", "n04008634", "plain"], 2))
    assert data.scenario.classes[0] == "tench"
    assert data.scenario.classes[1].startswith("dog")
    assert data.scenario.classes[2:] == ("missile", "projectile, missile", "plain")


def test_benchmarks_match_the_reference(shared):
    for title, entry in json.loads((shared / "reference" / "benchmarks.json").read_text()).items():
        ours = Benchmark.load(title)
        assert (ours.names, ours.order, list(ours.ids)) == (entry["classes"], entry["order"], entry.get("wnids", []))


def test_digits():
    data = ready(benchmark="digits")
    assert (len(data.train) + len(data.scored), data.scenario.classes[7]) == (1797, "seven")
    assert np.asarray(data.train.items[0].open()).max() > 200


def test_cifar_100_is_downloaded_by_torchvision_or_read_where_it_lies(tmp_path, monkeypatch):
    names, pixels = (
        Benchmark.load("cifar100").names,
        np.random.default_rng(0).integers(256, size=(100, 3072), dtype="u1"),
    )

    def download(self):
        (folder := self.root / CIFAR100.base_folder).mkdir(exist_ok=True)
        for name in ("train", "test", "meta"):
            content = {"data": pixels, "fine_labels": list(range(100)), "fine_label_names": names}
            (folder / name).write_bytes(pickle.dumps(content))

    monkeypatch.setattr(CIFAR100, "download", download)
    monkeypatch.setenv("CL_LIGHTNING_CACHE", str(tmp_path))
    with pytest.raises(InputError, match="cannot download CIFAR-100"):  # the checksums fail, so nothing is unpickled
        ready(benchmark="cifar100")
    monkeypatch.setattr(cifar, "check_integrity", lambda *_: True)
    for root in (None, tmp_path, tmp_path / CIFAR100.base_folder):
        data = ready(root, benchmark="cifar100")
        assert data.scenario.classes[data.train.labels[87]] == data.scenario.classes[0] == "television"
        assert np.array_equal(data.train.items[87].open(), pixels[87].reshape(3, 32, 32).transpose(1, 2, 0))


def write_parquet(path, labels, names=None, column="label", size=(48, 40)):
    contents = []
    for row in range(len(labels)):
        toys.photograph(row, size).save(buffer := BytesIO(), "PNG")
        contents.append({"bytes": buffer.getvalue(), "path": None})
    info = json.dumps({"info": {"features": {column: {"names": names}}}})
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({"image": contents, column: labels}, metadata={"huggingface": info} if names else None)
    pq.write_table(table, path, row_group_size=2)


def test_parquet_with_shards_row_groups_and_an_unlabelled_test_split(tmp_path):
    names = ["dog", "cat"]
    write_parquet(tmp_path / "data/train-00000-of-00002.parquet", [1, 0, 0], names)
    write_parquet(tmp_path / "data/train-00001-of-00002.parquet", [1], names)
    write_parquet(tmp_path / "data/test-00000-of-00001.parquet", [-1, -1, -1], names)
    write_parquet(tmp_path / "data/validation-00000-of-00001.parquet", ["cat", "dog"])
    data = ready(tmp_path, duplicates="keep")
    assert data.scenario.classes == ("dog", "cat")
    assert (data.train.labels.tolist(), data.scored.labels.tolist()) == ([1, 0, 0, 1], [1, 0])
    assert np.array_equal(data.train.items[2].open(), toys.photograph(2))


@pytest.mark.parametrize(("workers", "is_forked"), [(0, True), (1, True), (1, False)])
def test_shuffled_epochs_do_not_read_row_groups_again_and_leave_no_file(workers, is_forked, tmp_path, monkeypatch):
    """Forty groups are more than stay in memory. The images are too large to be kept decoded."""
    write_parquet(tmp_path / "data/train.parquet", ["a", "b"] * 40, size=(60, 50))
    write_parquet(tmp_path / "data/test.parquet", ["a", "b"], size=(60, 50))
    (temporary := tmp_path / "temporary").mkdir()
    read, log = pq.ParquetFile.read_row_group, tmp_path / "reads"

    def logged(file, index, **options):
        with log.open("a") as lines:
            print(index, file=lines)
        return read(file, index, **options)

    def fit(name):
        flags = f"--data.root={tmp_path / 'data'} --data.benchmark=null --data.duplicates=keep --data.workers={workers}"
        cl_lightning.fit("vim_digits", run_dir=name, flags=f"{flags} --model.epochs=2 --model.depth=1 --model.width=8")
        return torch.load(f"{name}/last.ckpt")["state_dict"]

    monkeypatch.setattr(pq.ParquetFile, "read_row_group", logged)
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    if not is_forked:
        monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")
    weights = fit("spooled")
    assert log.read_text().split().count("7") == 3  # to hash its images, to check them, and for the task
    gc.collect()
    assert not [*temporary.glob("cl-lightning-*")]
    monkeypatch.setattr("cl_lightning.finetune.dataset.spooled", list)
    workers = 0
    torch.testing.assert_close(fit("direct"), weights, atol=0, rtol=0)


def test_hugging_faces_cifar_100_has_a_crab(tmp_path):
    names = Benchmark.load("cifar100").names
    write_parquet(tmp_path / "train.parquet", [*range(100)], [x.replace("crab", "cra") for x in names], "fine_label")
    for benchmark in ("cifar100", None):
        assert read_source(tmp_path, benchmark).classes == names


def test_accents_are_spelt_one_way_in_every_layout(tmp_path):
    write_parquet(tmp_path / "names/train.parquet", ["cafe\u0301", "caf\u00e9", "dog"])
    write_parquet(tmp_path / "numbers/train.parquet", [0, 1], ["cafe\u0301", "dog"])
    toys.write_features(tmp_path / "features", ["cafe\u0301", "dog"])
    for root in ("names", "numbers", "features"):
        assert read_source(tmp_path / root, None).classes == ["caf\u00e9", "dog"]
    (data := TaskDataModule(tmp_path / "names")).known = Scenario(("cafe\u0301", "dog"), (2,))
    data.setup("fit")
    assert data.scenario.task_sizes == (2, 0)


def test_the_cifar_sample_is_read(shared):
    data = ready(shared / "data" / "cifar100-sample", benchmark="cifar100", images_per_class=7)
    assert (len(data.train), len(data.scored), data.train.items[0].open().size) == (700, 700, (32, 32))


def spoil_features(root, metadata=(), **tensors):
    path = toys.write_features(root) / "test.safetensors"
    with safe_open(path, "pt") as file:
        metadata = file.metadata() | dict(metadata)
    save_file({name: x.clone() for name, x in load_file(path).items()} | tensors, path, metadata)


BAD_ROOTS = {
    "is not a folder": lambda root: None,
    "holds no class folders": lambda root: toys.write_images(root, ["."], 2),
    "no training images of 'b'": lambda root: (toys.write_images(root, ["a"], 2) / "b").mkdir(),
    "lacks: 'c'": lambda root: toys.write_images(root, ["train/a", "train/b", "test/a", "test/c"], 1),
    "val has no class folders": lambda root: toys.write_images(root, ["train/a", "val"], 1),
    "but no labels": lambda root: toys.write_images(root, ["train", "valid", "test"], 1),
    "is ambiguous": lambda root: toys.write_images(root, ["bus", "train/steam", "train/diesel"], 2),
    "one folder too high": lambda root: toys.write_images(root, ["pets/cat", "pets/dog"], 2),
    "extra.parquet is of no known split": lambda root: [
        write_parquet(root / f"{name}.parquet", ["a", "b"]) for name in ("train", "extra")
    ],
    "does not name its classes": lambda root: write_parquet(root / "train.parquet", [0, 1]),
    "row 1 has no valid label": lambda root: write_parquet(root / "train.parquet", [0, 5], ["a"]),
    "but has 'image', 'kind'": lambda root: write_parquet(root / "train.parquet", ["a"], column="kind"),
    "cannot read .*test.safetensors": lambda root: (toys.write_features(root) / "test.safetensors").write_text("?"),
    "not finite": lambda root: spoil_features(root, features=torch.full((60, toys.WIDTH), torch.nan)),
    "prompts that are not finite": lambda root: spoil_features(root, text=torch.full((6, toys.WIDTH), torch.nan)),
    "integer in `ids` for each": lambda root: spoil_features(root, ids=torch.arange(3)),
    "list of strings": lambda root: spoil_features(root, {"classes": "[0, 1, 2, 3, 4, 5]"}),
    "labels outside": lambda root: spoil_features(root, labels=torch.full((60,), 6)),
    "differ in their classes or encoder": lambda root: spoil_features(root, {"pretrained": "other"}),
    "format version 2": lambda root: spoil_features(root, {"format_version": "2"}),
}


@pytest.mark.parametrize("message", BAD_ROOTS)
def test_bad_data_is_refused_with_its_cause_and_path(tmp_path, message):
    BAD_ROOTS[message](tmp_path / "root")
    with pytest.raises(InputError, match=message) as error:
        ready(tmp_path / "root").scored.keyed()
    assert str(tmp_path / "root") in str(error.value)
