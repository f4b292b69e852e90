"""Every head on timm's models and on encoders side by side, from `encode` to both exports."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import toy_encoders
import toys

import cl_lightning
from cl_lightning.cli import main


def encoder_flag(*names):
    parts = [{"model": name, "precision": "float32"} for name in names]
    several = {"class_path": "cl_lightning.encoders.Concatenation", "init_args": {"encoders": parts}}
    Path("encoder.yaml").write_text(json.dumps({"model": {"encoder": several if len(parts) > 1 else parts[0]}}))
    return "encoder.yaml"


@pytest.mark.parametrize(
    ("kinds", "head"),
    [(["registers"], "ranpac"), (["cnn"], "deep_head"), (["clip", "vit"], "deep_head"), (["cnn", "clip"], "simplecil")],
)
def test_features_exports_and_moved_weights_all_predict_as_the_run(kinds, head, tmp_path):
    places = [tmp_path / kind for kind in kinds]
    names = [toys.write_clip(x) if x.name == "clip" else toy_encoders.write_timm(x, x.name) for x in places]
    configs = ["folder", head, encoder_flag(*names)]
    flags = [f"--{key}={value}" for key, value in toys.smaller(toys.settings_of(*configs)).items()]
    flags += [
        "--trainer.accelerator=cpu",
        "--model.learn_held_out=false",
        "--data.root",
        toys.write_images(Path("photos"), "abc", 6),
    ]
    model, fresh = (
        cl_lightning.fit(*configs, run_dir="run", flags=flags),
        [toys.photograph(n, (32, 32)) for n in range(4)],
    )
    expected = model.probabilities(fresh)
    main(["encode", *(f"--config={name}" for name in configs), *map(str, flags), "--out=features"])
    again = cl_lightning.fit(*configs, run_dir="again", flags=[*flags, "--data.root=features"])
    assert again.results["accuracy_matrix"] == model.results["accuracy_matrix"]
    torch.testing.assert_close(again.probabilities(fresh), expected, atol=5e-3, rtol=0)
    model.export("out", "onnx")
    session, pixels = onnxruntime.InferenceSession("out/model.onnx"), np.stack(fresh).transpose(0, 3, 1, 2)
    (found,) = session.run(None, {each.name: pixels for each in session.get_inputs()})
    assert len(session.get_inputs()) == len(kinds)
    torch.testing.assert_close(torch.from_numpy(found), expected, atol=1e-3, rtol=0)
    moved = [place.rename(f"{place}_moved") for place in places]
    assert cl_lightning.load("out", "cpu", moved).probabilities(fresh).equal(expected)
    more = toys.write_images(Path("more"), "d", 2, seed=1)
    assert cl_lightning.load("run", "cpu", moved).learn(more).probabilities(fresh).shape == (4, 4)
