"""When an encoder runs in 8-bit integers, and its packed weights in the cache."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import toys
from safetensors.torch import load_file, save_file
from toy_encoders import write_timm

import cl_lightning
from cl_lightning.cli import main
from cl_lightning.data.images import PillowImage
from cl_lightning.encoders import Encoder
from cl_lightning.encoders.backends import exact_backend, has_int8
from cl_lightning.encoders.timm import TimmWeights
from cl_lightning.utils.files import cache_folder

CPU = torch.device("cpu")
IMAGES = [PillowImage(toys.photograph(seed)) for seed in range(6)]
needs_vnni = pytest.mark.skipif(not has_int8(CPU), reason="needs a CPU with VNNI")
needs_packing = pytest.mark.skipif(exact_backend(CPU) == "float32", reason="float32 is not packed")


def wide(folder, kind="registers", **arguments):
    return write_timm(folder, kind, **{"embed_dim": 128, "depth": 2} | arguments)


def encoded(name, **settings):
    return Encoder(name, **settings).encode_images(IMAGES)["features"]


@needs_vnni
@pytest.mark.parametrize("kind", ["clip", "registers", "mean pooling"])
def test_it_is_the_default_is_close_and_has_its_own_cache_entries(kind, tmp_path):
    name = toys.write_clip(tmp_path, width=128) if kind == "clip" else wide(tmp_path, kind)
    outputs = ["features", "centre_1", "mean_2"]
    exact, half, found = (
        Encoder(name, precision=x).encode_images(IMAGES, CPU, outputs) for x in ("float32", "16-bit", "auto")
    )
    assert Encoder(name).tower(CPU).backend == "int8"
    assert not found["features"].equal(half["features"])
    assert min(F.cosine_similarity(found[key], exact[key]).min() for key in outputs) > 0.997
    shutil.rmtree(cache_folder())
    assert Encoder(name).encode_images(IMAGES[4:5])["features"].equal(found["features"][4:5])


@pytest.mark.parametrize("backend", [pytest.param("int8", marks=needs_vnni), "int16"])
def test_one_image_is_shared_among_the_cores_and_keeps_its_bits(backend, tmp_path, monkeypatch):
    tower, parts = Encoder(wide(tmp_path), image_size=72).weights.load_tower(backend, CPU), []
    tower.cpu_batch, submit = 1, ThreadPoolExecutor.submit
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(ThreadPoolExecutor, "submit", lambda *given: parts.append(given[2]) or submit(*given))
    among_others = [*tower.run_over(IMAGES, tower)][2]
    assert parts == [*range(len(IMAGES))]
    (alone,) = tower.run_over(IMAGES[2:3], tower)
    assert slice(48, 86) in parts
    assert alone.outputs["features"].equal(among_others.outputs["features"])


@needs_vnni
def test_an_encoder_that_fails_the_check_keeps_16_bits_unless_asked(tmp_path):
    name = wide(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    for block in range(2):  # a huge channel that the next layer ignores, and that leaves the others no level
        weights[f"blocks.{block}.norm2.bias"][0], weights[f"blocks.{block}.mlp.fc1.weight"][:, 0] = 1e4, 0
    save_file(weights, tmp_path / "model.safetensors")
    assert [Encoder(name, precision=x).tower(CPU).backend for x in ("auto", "auto", "int8")] == [
        exact_backend(CPU)
    ] * 2 + ["int8"]
    assert encoded(name).equal(encoded(name, precision="16-bit"))


@pytest.mark.parametrize("settings", [{"kind": "cnn"}, {"embed_dim": 32}, {"embed_dim": 144, "num_heads": 6}])
def test_what_the_kernels_cannot_run_keeps_16_bits(settings, tmp_path):
    name = write_timm(tmp_path, **settings)
    assert {Encoder(name, precision=x).tower(CPU).backend for x in ("auto", "int8")} == {exact_backend(CPU)}


@needs_vnni
def test_a_model_from_before_int8_keeps_its_arithmetic_also_as_it_learns(tmp_path):
    photos, flags = toys.write_images(Path("photos"), "ab", 4), [f"--model.encoder.model={wide(tmp_path / 'vit')}"]
    flags += ["--data.root=photos", "--trainer.accelerator=cpu"]
    expected = cl_lightning.fit(
        "simplecil", run_dir="run", flags=[*flags, "--model.encoder.precision=16-bit"]
    ).probabilities(photos)
    checkpoint = torch.load("run/last.ckpt")
    checkpoint["settings"]["model"]["init_args"]["encoder"]["init_args"]["precision"] = "auto"
    torch.save(checkpoint, "today.ckpt")
    del checkpoint["results"]["provenance"]["encoding_version"]
    torch.save(checkpoint, "run/last.ckpt")
    (model := cl_lightning.load("run", "cpu")).export("out")
    assert [
        cl_lightning.load(x, "cpu").probabilities(photos).equal(expected) for x in ("run", "out", "today.ckpt")
    ] == [True, True, False]
    model.learn(toys.write_images(Path("more"), "c", 2, seed=1)).export("next")
    assert json.loads(Path("next/model.json").read_text())["encoding_version"] == 1


@needs_packing
@pytest.mark.parametrize("damage", ["none", "one bit", "cut short"])
def test_packed_weights_give_the_same_bits_and_damaged_ones_are_packed_again(damage, tmp_path, monkeypatch):
    name, pixels = wide(tmp_path), torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    expected, (path,) = Encoder(name).tower(CPU)(pixels), cache_folder().glob("weights-*/*")
    content = path.read_bytes()
    path.unlink()
    path.write_bytes(
        {
            "none": content,
            "one bit": content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
            "cut short": content[:999],
        }[damage]
    )
    if damage == "none":
        monkeypatch.delattr(TimmWeights, "load")
    torch.testing.assert_close(Encoder(name).tower(CPU)(pixels), expected, atol=0, rtol=0)
    assert load_file(path).keys() > {"prefix"}


@needs_packing
def test_packed_weights_do_not_outlive_their_preprocessing(tmp_path, monkeypatch):
    Encoder(name := wide(tmp_path)).tower(CPU)
    monkeypatch.setattr(TimmWeights, "fingerprint", "of a later timm")
    monkeypatch.setattr(TimmWeights, "as_asked", lambda self, own: own._replace(mean=[0.25] * 3))
    assert Encoder(name).tower(CPU).preprocessing.mean == [0.25] * 3


@needs_vnni
def test_products_that_saturate_are_noticed():
    script = "import torch, cl_lightning.encoders.backends as b; print(b.has_int8(torch.device('cpu')))"
    assert toys.python("-c", script, ONEDNN_MAX_CPU_ISA="AVX2").stdout == "False\n"


def test_a_model_takes_the_encoding_of_its_features(features, tmp_path):
    flags = [
        f"--data.root={toys.write_images(Path('photos'), 'ab', 4)}",
        f"--model.encoder.model={wide(tmp_path / 'vit')}",
    ]
    main(["encode", "-c", "simplecil", *flags, "--out=new", "--trainer.accelerator=cpu"])
    old, new = (
        cl_lightning.fit("simplecil", run_dir=name, flags=given)
        for name, given in {"a": [f"--data.root={features}"], "b": [*flags, "--data.root=new"]}.items()
    )
    assert [each.results["provenance"]["encoding_version"] for each in (old, new)] == [1, 2]


@needs_packing
@pytest.mark.parametrize("size", [(48, 40), (40, 133), (32, 32), (7, 9), (371, 41)])
@pytest.mark.parametrize("kind", ["clip", "timm", "squash"])
def test_a_packed_tower_crops_as_the_library_does(kind, size, tmp_path):
    preprocess = {"crop_mode": "squash"} if kind == "squash" else {}
    name = toys.write_clip(tmp_path) if kind == "clip" else write_timm(tmp_path, preprocess=preprocess)
    first, second = (Encoder(name).tower(CPU).resize(toys.photograph(0, size)) for _ in range(2))
    assert first.tobytes() == second.tobytes()
    assert len([*cache_folder().glob("weights-*/*")]) == (kind != "squash")


@needs_packing
def test_predict_needs_no_library_of_models_and_no_cache_that_it_can_write(tmp_path, monkeypatch):
    photos = toys.write_images(Path("photos"), "ab", 4)
    expected = cl_lightning.fit(
        "folder",
        run_dir="run",
        flags=["--data.root=photos", f"--model.encoder.model={wide(tmp_path / 'vit')}", "--trainer.accelerator=cpu"],
    ).probabilities(photos)
    script = "import sys, cl_lightning; cl_lightning.load('run', 'cpu').predict('photos'); print(*sys.modules)"
    modules = toys.python("-c", script).stdout.split()
    assert ("torch" in modules, {"open_clip", "timm", "torchvision", "sklearn", "lightning"} & {*modules}) == (
        True,
        set(),
    )
    Path("file").touch()
    monkeypatch.setenv("CL_LIGHTNING_CACHE", "file/cache")
    assert cl_lightning.load("run", "cpu").probabilities(photos).equal(expected)
