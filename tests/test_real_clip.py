"""OpenAI's ViT-B/16 on real images. The first run downloads its 600 MB."""

import open_clip
import pytest
import torch
import torch.nn.functional as F
import toys
from PIL import Image
from safetensors.torch import load_file
from torchvision.transforms.functional import pil_to_tensor

from cl_lightning.cli import main
from cl_lightning.data import TaskDataModule
from cl_lightning.data.images import FileImage
from cl_lightning.encoders import Encoder
from cl_lightning.tasks.distributed import ALONE
from cl_lightning.utils.errors import InputError


@pytest.fixture(scope="module", autouse=True)
def _weights():
    try:
        Encoder().weights.sha256  # noqa: B018
    except InputError as error:
        pytest.skip(f"needs the weights: {error}")


def test_the_tuned_encoder_matches_open_clip_and_knows_a_flower(tmp_path, device):
    pictures = [toys.photograph(seed, size=(600, 420)) for seed in (0, 1)]
    for index, picture in enumerate(pictures):
        picture.save(tmp_path / f"{index}.png")
    encoder = Encoder("ViT-B-16")  # the name without QuickGELU, which these weights must get all the same
    prompts = ["a photo of a temple.", "a photo of a flower.", "a photo of a dog that sleeps in the sun."]
    text = encoder.encode_texts(prompts)
    found = encoder.encode_images([FileImage(f"{index}.png") for index in (0, 1)], device)["features"]
    assert (found @ F.normalize(text).T).argmax(1).tolist() == [0, 1]
    model, transform = open_clip.create_model_from_pretrained("ViT-B-16-quickgelu", "openai")
    with torch.no_grad():
        expected = model.eval().encode_image(torch.stack(list(map(transform, pictures))))
        tokens = open_clip.tokenize(prompts)
        torch.testing.assert_close(text, model.encode_text(tokens), atol=1e-4, rtol=1e-4)
    assert F.cosine_similarity(found, expected).min() > 0.998


def test_bfloat16_stays_close_on_a_smooth_image():
    smooth = toys.photograph(2, size=(8, 8)).resize((224, 224), Image.Resampling.BICUBIC)
    pixels, cpu = pil_to_tensor(smooth)[None], torch.device("cpu")
    exact, rounded = (
        Encoder().weights.load_tower(backend, cpu)(pixels)["features"] for backend in ("float32", "bfloat16")
    )
    assert F.cosine_similarity(exact, rounded).item() > 0.9998


def test_the_demo_learns_the_digits(run):
    main(["fit", "--config", "digits.yaml", f"--run_dir={run}"])
    assert toys.results_of(run)["last"] > 80


def test_cifar_images_encode_to_the_reference_features(shared, device):
    test = (
        TaskDataModule(shared / "data" / "cifar100-sample", "cifar100").read(ALONE)[0].test[torch.arange(0, 1000, 125)]
    )
    found = Encoder().encode_images(test.items, device)["features"]
    reference = load_file(shared / "data" / "cifar100-clip" / "test.safetensors")
    cosines, nearest = (F.normalize(found) @ F.normalize(reference["features"].float()).T).max(1)
    assert cosines.mean() > 0.998
    assert torch.equal(reference["labels"][nearest], test.labels)


def test_zero_shot_cifar_100_is_the_published_figure(shared, run):
    root = shared / "data" / "cifar100-clip"
    main(["fit", "-c", "cifar100_b0inc10", "-c", "zero_shot", f"--data.root={root}", f"--run_dir={run}"])
    results = toys.results_of(run)
    assert (results["avg"], results["last"]) == pytest.approx((75.7, 67.2), abs=0.3)
