import numpy as np
import pytest
import torch
import toys
from safetensors.torch import load_file

from cl_lightning.clip import ClipEncoder, ClipModule
from cl_lightning.clip.fmm import FeatureModulation, LowRank
from cl_lightning.utils.errors import InputError


def test_equation_1_worked_by_hand():
    fmm = FeatureModulation(2, (1.0, 0.5, 0.25))
    fmm.current = LowRank(2, 1)
    with torch.no_grad():
        fmm.general.copy_(torch.tensor([[0.0, 2.0], [4.0, 0.0]]))  # x_G = (4, 4)
        fmm.set_finished(torch.tensor([[4.0, 0.0], [0.0, 0.0]]))  # finished tasks give (4, 0)
        fmm.current.up.copy_(torch.tensor([[0.0], [40.0]]))
        fmm.current.down.copy_(torch.tensor([[1.0, 1.0]]))
        fmm.current.scale.fill_(0.1)  # the current one gives (0, 12)
    torch.testing.assert_close(fmm(torch.tensor([[1.0, 2.0]])), torch.tensor([[1 + 2 + 1.0, 2 + 2 + 3.0]]))


def test_logits_are_a_hundred_cosines(features):
    module, _ = toys.train(features)
    stored = load_file(features / "test.safetensors")
    modulated, logits = (x.detach().numpy() for x in module(stored["features"]))
    cosines = modulated @ stored["text"].numpy().T / np.linalg.norm(modulated, axis=1, keepdims=True)
    np.testing.assert_allclose(logits, 100 * cosines, atol=1e-3)


def test_prompts_treat_names_as_text():
    assert ClipModule().prompts(["pine_tree", "{0} {name}"]) == [
        "a good photo of a pine tree.",
        "a good photo of a {0} {name}.",
    ]


def test_features_from_another_encoder_are_refused(features):
    with pytest.raises(InputError, match=r"another encoder.*--model.encoder.model ViT-B-16-quickgelu"):
        toys.train(features, encoder=ClipEncoder("ViT-B-32"))


def test_mixed_precision_trains_and_other_weight_types_are_refused(features, device):
    trainer = {"accelerator": device.type, "precision": "bf16-mixed"}
    assert toys.train(features, trainer=trainer)[1].matrix[0][0] > 80
    with pytest.raises(InputError, match="cannot be 64-true"):
        toys.train(features, trainer={"precision": 64})


def test_names_that_clip_cannot_tell_apart_are_refused(tmp_path, toy_clip):
    with pytest.raises(InputError, match="'sea lion' and 'sea_lion'"):
        toys.train(toys.write_images(tmp_path, ["cat", "sea lion", "sea_lion"], 2), encoder=ClipEncoder(toy_clip))
