import open_clip
import pytest
import torch
import torch.nn.functional as F
import toys
from PIL import Image
from safetensors.torch import load_file

from cl_lightning.data.images import FileImage
from cl_lightning.encoders import Encoder
from cl_lightning.encoders.open_clip import ClipTimmTower, ClipTower
from cl_lightning.encoders.vit import TunedViT
from cl_lightning.utils.errors import InputError

CPU = torch.device("cpu")
MODELS = {
    "quick gelu": ({}, TunedViT),
    "gelu": ({"quick_gelu": False}, TunedViT),
    "mean pooling": ({"pool_type": "avg", "no_ln_pre": True, "final_ln_after_pool": True}, TunedViT),
    "patches that leave a margin": ({"image_size": 36}, TunedViT),
    "own preprocessing": ({"preprocess": {"mean": [0.5] * 3, "std": [0.5] * 3, "resize_mode": "squash"}}, TunedViT),
    "tanh gelu": ({"quick_gelu": False, "act_kwargs": {"approximate": "tanh"}}, None),
    "layer scale": ({"ls_init_value": 0.5}, TunedViT),
    "resnet": ({"layers": [1, 1, 1, 1], "width": 8, "patch_size": None}, ClipTower),
}


@pytest.mark.parametrize("name", MODELS)
def test_files_encode_as_in_open_clip(tmp_path, name, device):
    settings, kind = MODELS[name]
    repository = toys.write_clip(tmp_path / "clip", **settings)
    paths = sorted(toys.write_images(tmp_path, ["a"], 19).glob("a/*"))
    model, transform = open_clip.create_model_from_pretrained(repository)
    with torch.no_grad():
        expected = model.eval().encode_image(torch.stack([transform(Image.open(path)) for path in paths]))
    images = [FileImage(str(path)) for path in paths]
    exact = Encoder(repository, precision="float32")
    found = exact.encode_images(images, device)["features"]
    torch.testing.assert_close(found, expected, atol=1e-4 if device == CPU else 1e-2, rtol=0)
    assert kind in (None, type(exact.tower(device)))
    assert F.cosine_similarity(Encoder(repository).encode_images(images, device)["features"], expected).min() > 0.998


@pytest.mark.parametrize("backend", ["float32", "bfloat16", "float16", "int16"])
@pytest.mark.parametrize("quick_gelu", [True, False])
@pytest.mark.parametrize("outputs", [("class_1", "mean_2", "class_3", "features"), ("patches_1", "centre_3", "mean_3")])
def test_inner_tokens_are_those_of_open_clip(tmp_path, outputs, quick_gelu, backend):
    weights = Encoder(toys.write_clip(tmp_path, quick_gelu)).weights
    visual = weights.load().visual
    pixels = torch.randint(256, (5, 3, 32, 32), dtype=torch.uint8)
    mean, std = (torch.tensor(visual.preprocess_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    inner = visual.forward_intermediates((pixels / 255 - mean) / std, output_fmt="NLC", output_extra_tokens=True)
    expected = {"features": inner["image_features"]}
    for n, (first, rest) in enumerate(
        zip(inner["image_intermediates_prefix"], inner["image_intermediates"], strict=True)
    ):
        expected |= {f"class_{n + 1}": first[:, 0], f"patches_{n + 1}": rest, f"mean_{n + 1}": rest.mean(1)}
        expected[f"centre_{n + 1}"] = rest[:, [5, 6, 9, 10]].mean(1)
    found = weights.load_tower(backend, CPU)(pixels, outputs)
    tolerance = {"float32": 1e-4, "int16": 2e-3}.get(backend, 0.05)
    torch.testing.assert_close(found, {name: expected[name] for name in outputs}, atol=tolerance, rtol=0)


TRUNK = {"timm_model_name": "test_vit", "timm_pool": "token", "timm_proj": "linear", "image_size": 160}


@pytest.mark.parametrize(
    ("settings", "size", "kind", "outputs"),
    [
        ({"attentional_pool": True, "attn_pooler_heads": 2}, None, ClipTower, ["class_3", "mean_1"]),
        (MODELS["resnet"][0], None, ClipTower, ["mean_5", "mean_2"]),
        (TRUNK, None, ClipTimmTower, ["class_6", "mean_2"]),
        (TRUNK, 32, ClipTimmTower, ["class_6", "mean_2"]),
    ],
)
def test_towers_off_the_tuned_path_have_inner_outputs_too(tmp_path, settings, size, kind, outputs):
    repository = toys.write_clip(tmp_path, **settings)
    visual = open_clip.create_model(repository, force_image_size=size).visual.eval()
    tower = Encoder(repository, image_size=size, precision="float32").tower(CPU)
    pixels = torch.randint(256, (2, 3, *tower.preprocessing.size), dtype=torch.uint8)
    images = (pixels - tower.mean) / tower.std
    inner = visual.forward_intermediates(images, output_extra_tokens=True)
    expected = {"features": visual(images)}
    for name in outputs:
        n = int(name[-1]) - 1
        is_class = name.startswith("class")
        expected[name] = (
            inner["image_intermediates_prefix"][n][:, 0] if is_class else inner["image_intermediates"][n].mean((2, 3))
        )
    assert (type(tower), tower.depth) == (kind, int(outputs[0][-1]))
    torch.testing.assert_close(tower(pixels, list(expected)), expected, atol=1e-4, rtol=1e-4)


def test_a_folders_weights_may_have_any_name_and_load_without_a_warning(tmp_path, caplog):
    repository, pixels = toys.write_clip(tmp_path), torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    expected, file = Encoder(repository).tower(CPU)(pixels), tmp_path / "open_clip_model.safetensors"
    torch.save(load_file(file), tmp_path / "open_clip_pytorch_model.bin")
    file.unlink()
    torch.testing.assert_close(Encoder(repository).tower(CPU)(pixels), expected, atol=0, rtol=0)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("name", ["class_0", "class_4", "pooled"])
def test_an_output_that_does_not_exist_is_refused(toy_clip, name):
    with pytest.raises(InputError, match="for n up to 3"):
        Encoder(toy_clip).tower(CPU)(torch.zeros(1, 3, 32, 32, dtype=torch.uint8), [name])
