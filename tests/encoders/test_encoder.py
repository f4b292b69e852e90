import contextlib
import hashlib
import shutil
import sqlite3
from pathlib import Path

import open_clip
import pytest
import torch
import toys
from PIL import Image

from cl_lightning.data.checking import DRAFT_SIDE
from cl_lightning.data.images import FileImage, PillowImage
from cl_lightning.data.pipeline import DecodedBatches, in_turn, on_each_core
from cl_lightning.encoders import Encoder
from cl_lightning.encoders.open_clip import ClipWeights
from cl_lightning.encoders.tower import Tower
from cl_lightning.encoders.weights import Weights
from cl_lightning.tasks.distributed import ALONE
from cl_lightning.tasks.samples import content_keys
from cl_lightning.utils.errors import InputError
from cl_lightning.utils.files import cache_folder


@pytest.fixture
def images(tmp_path):
    return [FileImage(str(path)) for path in sorted(toys.write_images(tmp_path, ["a"], 40).glob("a/*"))]


@pytest.fixture
def encoded(monkeypatch):
    """Return a function that counts the images that went through a tower since it was last called."""
    sizes, run_over = [], Tower.run_over

    def counting(tower, images, network):
        for batch in run_over(tower, images, network):
            sizes.append(len(batch.rows))
            yield batch

    monkeypatch.setattr(Tower, "run_over", counting)
    return lambda: sum(sizes.pop() for _ in range(len(sizes)))


def features(model, images, **settings):
    return Encoder(model, **settings).encode_images(images)["features"]


def test_an_image_is_encoded_once_whatever_its_name_or_company(toy_clip, images, encoded, tmp_path):
    first = features(toy_clip, images[:30] + images[:5])
    assert encoded() == 30
    copy = FileImage(str(shutil.copy(images[3].path, tmp_path / "copy.jpg")))
    moved_model = f"local-dir:{shutil.copytree(toy_clip.partition(':')[2], tmp_path / 'moved')}"
    second = features(moved_model, [copy, *images[::-1]])
    assert encoded() == 10
    assert torch.equal(second[0], first[3])
    assert torch.equal(second[1:].flip(0)[:30], first[:30])


def test_a_changed_image_weight_or_preprocessing_is_never_served_stale(images, encoded, tmp_path):
    model = toys.write_clip(tmp_path / "clip")
    seen = [features(model, images[:1])]
    toys.photograph(77).save(images[0].path)
    seen.append(features(model, images[:1]))
    seen.append(features(model, images[:1], image_size=16))
    seen.append(features(toys.write_clip(tmp_path / "clip", seed=1), images[:1]))
    seen.append(features(toys.write_clip(tmp_path / "clip", seed=1, quick_gelu=False), images[:1]))
    seen.append(features(toys.write_clip(tmp_path / "clip", seed=1, preprocess={"std": [1, 1, 1]}), images[:1]))
    assert encoded() == len(torch.cat(seen).unique(dim=0)) == 6


def test_a_warm_cache_loads_no_weights(toy_clip, images, monkeypatch):
    cold = features(toy_clip, images), Encoder(toy_clip).encode_texts(["a cat", "a dog"])
    monkeypatch.delattr(Weights, "loading")
    torch.testing.assert_close((features(toy_clip, images), Encoder(toy_clip).encode_texts(["a cat", "a dog"])), cold)


def test_an_interruption_keeps_what_was_encoded(toy_clip, images, encoded, monkeypatch):
    open_image, threads = FileImage.open, torch.get_num_threads()

    def interrupt(image, draft=False):
        if image == images[34] and draft != DRAFT_SIDE:
            raise KeyboardInterrupt
        return open_image(image)

    with monkeypatch.context() as patch:
        patch.setattr(FileImage, "open", interrupt)
        with pytest.raises(KeyboardInterrupt):
            features(toy_clip, images, precision="float32")  # in batches of 17, on any machine
    encoded()
    features(toy_clip, images, precision="float32")
    assert (encoded(), torch.get_num_threads()) == (6, threads)


def test_a_large_jpeg_is_decoded_at_a_reduced_size_except_for_an_earlier_model(toy_clip, tmp_path):
    toys.photograph(0, (400, 300)).save(path := tmp_path / "large.jpg")
    (earlier := Encoder(toy_clip, precision="float32")).version = 1
    whole, reduced = (Image.open(path) for _ in range(2))
    reduced.draft(None, (100, 75))  # a quarter, since an eighth would leave less than 1.5 × 32 pixels
    expected = features(toy_clip, [PillowImage(whole), PillowImage(reduced)], precision="float32")
    found = [
        each.encode_images([FileImage(str(path))])["features"]
        for each in (earlier, Encoder(toy_clip, precision="float32"))
    ]
    torch.testing.assert_close(torch.cat(found), expected, atol=1e-5, rtol=0)
    assert not expected[0].allclose(expected[1], atol=1e-4)


def test_a_damaged_entry_is_encoded_again(toy_clip, images, encoded):
    first = features(toy_clip, images, precision="float32")
    with contextlib.closing(sqlite3.connect(next(cache_folder().rglob("*.sqlite")))) as database, database:
        database.execute("UPDATE vectors SET data = zeroblob(length(data)) WHERE rowid = 3")
    encoded()
    torch.testing.assert_close(features(toy_clip, images, precision="float32"), first)
    assert encoded() == 1


def test_a_run_hashes_each_settled_file_once(toy_clip, monkeypatch):
    photos, hashed, sha256 = toys.write_images(Path("photos"), "ab", 5), [], hashlib.sha256
    monkeypatch.setattr("cl_lightning.tasks.samples.CLOCK_TICK", 0)
    monkeypatch.setattr(hashlib, "sha256", lambda content=b"": hashed.append(content) or sha256(content))
    toys.fit_folder(photos, "run", toy_clip)
    assert [hashed.count(path.read_bytes()) for path in photos.glob("*/*")] == [1] * 10


@pytest.mark.parametrize("tick", [0, 2])
def test_an_image_that_changes_after_it_is_hashed_is_not_cached(tick, toy_clip, images, monkeypatch):
    monkeypatch.setattr("cl_lightning.tasks.samples.CLOCK_TICK", tick)
    expected, content = features(toy_clip, images[:1], precision="float32"), images[0].content()
    with monkeypatch.context() as patch:
        patch.setenv("CL_LIGHTNING_CACHE", "cold")
        keys = content_keys(images[:1])
        toys.photograph(77).save(images[0].path)
        with pytest.raises(InputError, match="has changed since the run began"):
            Encoder(toy_clip, precision="float32").table(images[:1], keys, ["features"], ALONE)
        Path(images[0].path).write_bytes(content)
        assert features(toy_clip, images[:1], precision="float32").equal(expected)


def test_inner_tokens_are_cached_too(toy_clip, images, encoded):
    for expected in (40, 0):
        found = Encoder(toy_clip).encode_images(images, outputs=["features", "class_2"])
        assert (encoded(), found["class_2"].shape, found["features"].shape) == (expected, (40, 32), (40, toys.WIDTH))


def test_unreadable_images_are_listed_all_at_once(toy_clip, images):
    Path(images[1].path).write_text("no image")
    Path(images[30].path).write_bytes(images[30].content()[:-200])
    with pytest.raises(InputError) as error:
        features(toy_clip, images)
    assert [line.strip().partition(":")[0] for line in str(error.value).splitlines()[1:]] == [
        images[1].path,
        images[30].path,
    ]


def test_worker_processes_give_what_threads_give(toy_clip, images):
    Path(images[4].path).write_text("no image")
    tower = Encoder(toy_clip, precision="float32").tower(torch.device("cpu"))
    batches = DecodedBatches(images, 3, tower.resize)
    threads, processes = list(on_each_core(tower, batches)), list(in_turn(tower, batches, torch.device("meta")))
    assert [row for batch in processes for row in batch.rows] == [row for row in range(40) if row != 4]
    torch.testing.assert_close(*(torch.cat([b.outputs["features"] for b in way]) for way in (threads, processes)))


@pytest.mark.parametrize(
    ("model", "pretrained", "quick_gelu", "mean"),
    [
        ("ViT-B-16", "openai", True, 0.48145466),
        ("ViT-B/16", "openai", True, 0.48145466),
        ("ViT-B-16-quickgelu", "laion2b_s34b_b88k", False, 0.48145466),
        ("ViT-L-14", "laion2b_s32b_b82k", False, 0.5),
        ("ViT-B-16-quickgelu", "own.pt", True, 0.48145466),
        ("ViT-B-16", "own.pt", False, 0.48145466),
        ("ViT-B-16-SigLIP", "own.pt", False, 0.5),
    ],
)
def test_weights_get_their_own_activation_and_preprocessing(model, pretrained, quick_gelu, mean, monkeypatch):
    Path("own.pt").touch()
    asked = {}
    monkeypatch.setattr("cl_lightning.encoders.open_clip.download_pretrained", lambda recipe: "own.pt")
    monkeypatch.setattr(
        open_clip, "create_model", lambda name, _, **rest: asked.update(rest, name=name) or torch.nn.ReLU()
    )
    ClipWeights(model, pretrained).load()
    assert (asked["force_quick_gelu"], asked["force_preprocess_cfg"]["mean"][0]) == (quick_gelu, mean)
    assert "quickgelu" not in asked["name"]


def test_a_weights_file_is_named_without_being_there():
    assert ClipWeights("ViT-B-16", "absent/own.pt").names == {"model": "ViT-B-16", "pretrained": "own.pt"}
    assert ClipWeights("ViT-B-16", "openai").names == toys.OPENAI


@pytest.mark.parametrize(
    ("model", "pretrained", "message"),
    [
        ("ViT-B16", "openai", "Did you mean ViT-B-16"),
        ("ViT-B-16", "opnai", "neither a file nor published weights"),
        ("ViT-S-32-alt", "trap.pt", "cannot load trap.pt"),
        ("local-dir:absent", "", "cannot get the weights"),
    ],
)
def test_bad_weights_are_refused_and_run_no_code(model, pretrained, message):
    torch.save(toys.Trap(), "trap.pt")
    with pytest.raises(InputError, match=message):
        Encoder(model, pretrained).encode_texts(["a cat"])
    assert not Path("sprung").exists()
