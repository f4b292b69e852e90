import json
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
import toys
from PIL import Image
from safetensors.torch import save_file
from torchvision.transforms.functional import pil_to_tensor
from toy_encoders import write_timm

from cl_lightning.data.images import FileImage, PillowImage
from cl_lightning.encoders import Encoder
from cl_lightning.encoders.settings import located, restore
from cl_lightning.encoders.timm import TimmTower
from cl_lightning.encoders.vit import TunedViT
from cl_lightning.tasks.samples import KINDS, Layers
from cl_lightning.utils.errors import InputError

CPU = torch.device("cpu")
POOLED = ("mean", "centre")
MODELS = {
    "layer scale": ("vit", {}, TunedViT, KINDS),
    "registers": ("registers", {}, TunedViT, KINDS),
    "registers with positions": ("registers", {"no_embed_class": False, "global_pool": "avg"}, TunedViT, KINDS),
    "registers alone": ("registers", {"class_token": False, "global_pool": "avgmax"}, TunedViT, KINDS[1:]),
    "mean pooling": ("mean pooling", {}, TunedViT, KINDS[1:]),
    "attention pooling": ("mean pooling", {"global_pool": "map"}, TunedViT, KINDS[1:]),
    "like clip": ("vit", {"pre_norm": True, "act_layer": "quick_gelu", "init_values": None}, TunedViT, KINDS),
    "no biases": ("vit", {"qkv_bias": False, "proj_bias": False}, TunedViT, KINDS),
    "squashed": ("vit", {"preprocess": {"crop_mode": "squash", "interpolation": "bilinear"}}, TunedViT, KINDS),
    "qk norm": ("qk norm", {"reg_tokens": 2}, TimmTower, KINDS),
    "tanh gelu": ("mean pooling", {"act_layer": "gelu_tanh"}, TimmTower, KINDS[1:]),
    "rms norm": ("vit", {"norm_layer": "rmsnorm"}, TimmTower, KINDS),
    "a norm in the mlp": ("vit", {"scale_mlp_norm": True}, TimmTower, KINDS),
    "a norm after the patches": ("vit", {"embed_norm_layer": "layernorm"}, TimmTower, KINDS),
    "cnn": ("cnn", {}, TimmTower, POOLED),
}
SMALL = "test_vit.r160_in1k"  # timm's own tiny ViT


@pytest.fixture
def paths(tmp_path):
    return sorted(toys.write_images(tmp_path, ["a"], 5).glob("a/*"))


def encoded(encoder, paths, outputs=("features",), device=CPU):
    return encoder.encode_images([FileImage(str(path)) for path in paths], device, outputs)


@torch.no_grad()
def timms_own(model, paths, size=None):
    """Return all outputs, from files through timm's transform. A ViT's tokens are read off its blocks."""
    transform = timm.data.create_transform(**timm.data.resolve_data_config({"img_size": size}, model=model))
    images, tokens = torch.stack([transform(Image.open(path)) for path in paths]), []
    for block in getattr(model, "blocks", ()):
        block.register_forward_hook(lambda module, inputs, output: tokens.append(output))
    found = {"features": model.eval()(images)}
    found |= {f"class_{n}": x[:, 0] for n, x in enumerate(tokens, start=1)}
    for n, grid in enumerate(model.forward_intermediates(images, intermediates_only=True), start=1):
        margin = round(grid.shape[2] / 5)
        inner = slice(margin, grid.shape[2] - margin)
        found[f"patches_{n}"] = grid.permute(0, 2, 3, 1).flatten(1)
        found[f"mean_{n}"], found[f"centre_{n}"] = grid.mean((2, 3)), grid[:, :, inner, inner].mean((2, 3))
    return found


@pytest.mark.parametrize("name", MODELS)
def test_files_encode_as_in_timm(tmp_path, paths, name, device):
    kind, settings, path, kinds = MODELS[name]
    repository = write_timm(tmp_path / "timm", kind, **settings)
    expected = timms_own(timm.create_model(repository, pretrained=True, num_classes=0), paths)
    exact, depth = Encoder(repository, precision="float32"), 5 if kind == "cnn" else 3
    assert (type(exact.tower(device)), exact.layers(device)) == (path, [Layers("", depth, kinds)])
    everything = ["features", *(f"{kind}_{n + 1}" for kind in kinds for n in range(depth))]
    for outputs in (["features"], [f"{kinds[0]}_3", "mean_1"], everything):
        found = encoded(exact, paths, outputs, device)
        tolerance = 1e-4 if device == CPU else 1e-2
        torch.testing.assert_close(found, {name: expected[name] for name in outputs}, atol=tolerance, rtol=tolerance)
    for name, values in encoded(Encoder(repository), paths, everything, device).items():
        assert F.cosine_similarity(values, expected[name]).min() > 0.998


@pytest.mark.parametrize("backend", ["bfloat16", "float16", "int16"])
@pytest.mark.parametrize("kind", ["registers", "mean pooling"])
def test_the_tuned_path_is_close_in_every_type(tmp_path, kind, backend):
    weights, pixels = Encoder(write_timm(tmp_path, kind)).weights, torch.randint(256, (3, 3, 32, 32), dtype=torch.uint8)
    found, exact = (weights.load_tower(each, CPU)(pixels, ["features", "centre_2"]) for each in (backend, "float32"))
    torch.testing.assert_close(found, exact, atol=2e-3 if backend == "int16" else 0.05, rtol=0)


@pytest.mark.parametrize("kind", ["vit", "registers", "qk norm", "cnn"])
def test_another_image_size_is_as_in_timm(tmp_path, paths, kind):
    repository, size = write_timm(tmp_path / "timm", kind), {} if kind == "cnn" else {"img_size": 48}
    expected = timms_own(timm.create_model(repository, pretrained=True, num_classes=0, **size), paths, 48)
    found = encoded(Encoder(repository, image_size=48, precision="float32"), paths, ["features", "centre_2"])
    torch.testing.assert_close(found, {name: expected[name] for name in found}, atol=1e-4, rtol=1e-4)


@pytest.fixture
def published(monkeypatch):
    """Stand in for the hub, with random weights of `SMALL`."""
    model = timm.create_model(SMALL)
    save_file(model.state_dict(), "own.safetensors")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: "own.safetensors")
    model.reset_classifier(0)
    return model


def test_a_name_a_tag_and_a_file_give_the_tags_preprocessing(published, paths):
    expected = timms_own(published, paths)["features"]
    settings = {"class_path": "cl_lightning.encoders.Encoder", "init_args": {"model": "test_vit"}}
    encoders = [Encoder(SMALL), Encoder("test_vit"), Encoder("test_vit", "r160_in1k")]
    assert [each.names for each in encoders] == [{"model": SMALL, "pretrained": "r160_in1k"}] * 3
    encoders.append(restore(located(settings, [Path("own.safetensors")])))
    assert len({each.weights.fingerprint for each in encoders}) == 1
    found = encoded(Encoder(SMALL, "own.safetensors", precision="float32"), paths)["features"]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_copy_keeps_a_tag_that_is_not_the_default():
    Path("copy.bin").touch()
    moved = Encoder("resnet18", "tv_in1k").weights.moved_to(Path("copy.bin"))
    assert moved["model"] == "resnet18.tv_in1k"
    assert Encoder(**moved).weights.fingerprint != Encoder("resnet18", "copy.bin").weights.fingerprint


def test_a_repository_on_the_hub_is_the_same_as_its_copy(tmp_path, paths, monkeypatch):
    copy = Encoder(write_timm(tmp_path / "timm"))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name, **__: tmp_path / "timm" / name)
    remote = Encoder("hf-hub:owner/name", precision="float32")
    assert (remote.has_text, remote.weights.fingerprint) == (False, copy.weights.fingerprint)
    assert encoded(remote, paths)["features"].shape == (5, 32)


def test_a_name_that_both_libraries_have_is_open_clips_only_with_its_weights():
    encoders = (
        Encoder("convnext_base"),
        Encoder("convnext_base.fb_in22k"),
        Encoder("convnext_base", "laion400m_s13b_b51k"),
    )
    assert [each.has_text for each in encoders] == [False, False, True]


@pytest.mark.parametrize(
    ("model", "pretrained", "message"),
    [
        ("vit_base_patch16_244", None, "Did you mean vit_base_patch16_224"),
        ("resnet18.a1_in1", None, "Did you mean a1_in1k"),
        (SMALL, "openai", "neither a file nor published weights"),
        ("vit_huge_patch16_gap_448.in1k_ijepa", None, "Download https"),
        (SMALL, "trap.pt", "cannot load trap.pt"),
        (SMALL, "fewer.pt", "it lacks 'blocks.5.norm1.bias'"),
        (SMALL, "more.pt", "the model has no 'blocks.6.norm1.bias'"),
        ("test_resnet", "own.safetensors", "it lacks"),
    ],
)
def test_bad_weights_are_refused_in_one_line_and_run_no_code(published, model, pretrained, message):
    weights = published.state_dict()
    torch.save(toys.Trap(), "trap.pt")
    torch.save(weights | {"blocks.6.norm1.bias": torch.zeros(64)}, "more.pt")
    torch.save({key: value for key, value in weights.items() if key != "blocks.5.norm1.bias"}, "fewer.pt")
    with pytest.raises(InputError, match=message) as error:
        Encoder(model, pretrained).tower(CPU)
    assert "\n" not in str(error.value)
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{", "not a config of timm"),
        ('{"model_type": "vit"}', "names no `architecture`"),
        ('{"architecture": "x"}', "Unknown"),
    ],
)
def test_a_bad_config_is_refused(tmp_path, config, message):
    repository = write_timm(tmp_path)
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(InputError, match=message):
        Encoder(repository).tower(CPU)


def test_a_network_that_cannot_encode_the_images_is_refused(tmp_path):
    with pytest.raises(InputError, match="does not pool"):
        Encoder(write_timm(tmp_path / "tokens", global_pool="")).tower(CPU)
    repository = write_timm(tmp_path / "fixed", preprocess={"fixed_input_size": False})
    with pytest.raises(InputError, match=r"cannot run .* at 48 pixels"):
        Encoder(repository, image_size=48).tower(CPU)


def test_a_changed_preprocessing_is_never_served_stale(tmp_path, paths):
    repository, path = write_timm(tmp_path / "timm"), tmp_path / "timm" / "config.json"
    before, config = encoded(Encoder(repository), paths)["features"], json.loads(path.read_text())
    config["pretrained_cfg"]["crop_pct"] = 0.5
    path.write_text(json.dumps(config))
    assert not encoded(Encoder(repository), paths)["features"].allclose(before, atol=0.01)


def test_text_is_refused_and_no_prompts_are_fine(tmp_path):
    encoder = Encoder(write_timm(tmp_path))
    assert (encoder.has_text, encoder.origin([]).texts) == (False, {})
    with pytest.raises(InputError, match="has no text encoder"):
        encoder.origin(["a cat"])


def test_loading_leaves_the_random_generator_alone(tmp_path, toy_clip):
    models = [write_timm(tmp_path / kind, kind) for kind in ("vit", "cnn")]
    state = torch.get_rng_state()
    for model in (*models, toy_clip):
        Encoder(model).tower(CPU)
    Encoder(toy_clip).encode_texts(["a cat"])
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("kind", ["vit", "cnn"])
def test_without_normalisation_pixels_lie_between_0_and_1(tmp_path, kind):
    name, image = write_timm(tmp_path / "model", kind, preprocess={"crop_pct": 1}), toys.photograph(0, (32, 32))
    encoders = [Encoder(name, precision="float32", normalise=each) for each in (True, False)]
    own, raw = (each.encode_images([PillowImage(image)])["features"] for each in encoders)
    expected = encoders[0].weights.load()(pil_to_tensor(image)[None] / 255)
    torch.testing.assert_close(raw, expected, atol=1e-4, rtol=0)
    assert not own.allclose(raw, atol=0.01)
    assert encoders[1].names == encoders[0].names | {"normalise": "false"}
