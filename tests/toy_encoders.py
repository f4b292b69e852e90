"""Tiny random models of timm, for pictures of 32 pixels."""

import json

import timm
import torch
from safetensors.torch import save_file

VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 3, "num_heads": 2}
PLAIN = "vit_tiny_patch16_224"
KINDS = {
    "vit": (PLAIN, VIT | {"init_values": 0.5}),  # with LayerScale
    "registers": (PLAIN, VIT | {"init_values": 0.5, "reg_tokens": 4, "no_embed_class": True}),
    "mean pooling": (PLAIN, VIT | {"class_token": False, "global_pool": "avg"}),
    "qk norm": (PLAIN, VIT | {"qk_norm": True}),  # which the tuned path declines
    "cnn": ("resnet10t", {"channels": [8, 8, 16, 24], "stem_width": 8}),
}
PREPROCESSING = {"input_size": [3, 32, 32], "crop_pct": 0.9, "interpolation": "bicubic", "crop_mode": "center"}
PREPROCESSING |= {"mean": [0.4, 0.5, 0.6], "std": [0.3, 0.2, 0.25]}


def write_timm(folder, kind="vit", seed=0, preprocess=None, **arguments):
    """Write a repository of one of the `KINDS`, with a classifier, and return the name that opens it."""
    architecture, arguments = KINDS[kind][0], KINDS[kind][1] | arguments
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = timm.create_model(architecture, num_classes=5, **arguments)
        weights = model.state_dict()
        for name, tensor in weights.items():  # so that no bias or token is zero and no gain is one
            if tensor.is_floating_point() and "running" not in name:
                tensor += 0.1 * torch.randn_like(tensor)
    recipe = {key: model.pretrained_cfg[key] for key in ("classifier", "first_conv", "fixed_input_size")}
    recipe |= PREPROCESSING | (preprocess or {})
    config = {"architecture": architecture, "num_classes": 5, "model_args": arguments, "pretrained_cfg": recipe}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return f"local-dir:{folder}"
