"""Checkpoints in the official layout, from the hub or a file."""

import math
import pickle
from argparse import Namespace
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from timm.layers import resample_abs_pos_embed
from torch import Tensor

from cl_lightning.utils.errors import InputError, blame, some
from cl_lightning.vim.network import Vim, with_middle

OFFICIAL = {  # by width
    192: "hf-hub:hustvl/Vim-tiny-midclstok/vim_t_midclstok_76p1acc.pth",
    384: "hf-hub:hustvl/Vim-small-midclstok/vim_s_midclstok_80p5acc.pth",
}
WAYS_OUT = "Pass a file as --model.pretrained, or null to start from random weights"


def source_of(pretrained: str, width: int) -> str:
    """Spell out `official`."""
    if pretrained == "official" and width not in OFFICIAL:
        raise InputError(f"Official Vim weights have a width of 192 or 384, not {width}. {WAYS_OUT}.")
    return OFFICIAL[width] if pretrained == "official" else pretrained


def find(source: str) -> Path:
    """Return the file that a path or `hf-hub:OWNER/REPOSITORY/FILE` names."""
    if not source.startswith("hf-hub:"):
        if not (path := Path(source).expanduser()).is_file():
            raise InputError(f"--model.pretrained {source} is not a file.")
        return path
    with blame(f"Cannot get the pretrained weights {source}. {WAYS_OUT}. The cause", OSError, ValueError):
        parts = source.removeprefix("hf-hub:").split("/")
        return Path(hf_hub_download("/".join(parts[:2]), "/".join(parts[2:])))


def read(path: Path) -> dict[str, Tensor]:
    """Read tensors only. An official file has them under `model`, beside the arguments of its training."""
    faults = (OSError, EOFError, RuntimeError, ValueError, LookupError, SafetensorError)
    with blame(f"cannot read the weights {path}", *faults), torch.serialization.safe_globals([Namespace]):
        try:
            stored = torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:  # whose text advises an unsafe load
            stored = None
    weights = stored.get("model", stored) if isinstance(stored, dict) else None
    if not isinstance(weights, dict) or not all(isinstance(value, Tensor) for value in weights.values()):
        raise InputError(f"{path} is damaged, or holds something other than Vim's weights.")
    return weights


def resize_positions(positions: Tensor, patches: int) -> Tensor:
    """Resize the square grid of patches. The class token's position, in the middle, stays as it is."""
    middle, side = (positions.shape[1] - 1) // 2, math.isqrt(patches)
    before, token, after = positions.tensor_split([middle, middle + 1], dim=1)
    grid = resample_abs_pos_embed(torch.cat([before, after], dim=1), [side, side], num_prefix_tokens=0)
    return with_middle(grid, token)


def load_weights(network: Vim, path: Path, with_head: bool = True) -> None:
    """Load a file key for key. Only its image size may differ, and its head if that is left out."""
    own, weights = network.state_dict(), read(path)
    if not with_head:
        weights |= {key: value for key, value in own.items() if key.startswith("head.")}
    positions = weights.get("pos_embed", torch.empty(0))
    if positions.ndim == 3 and positions.shape[1] > 1 and math.sqrt(positions.shape[1] - 1).is_integer():
        weights["pos_embed"] = resize_positions(positions, network.pos_embed.shape[1] - 1)
    faults = {
        "it lacks": [key for key in own if key not in weights],
        "it also has": [key for key in weights if key not in own],
        "it has other shapes of": [key for key in own if key in weights and weights[key].shape != own[key].shape],
    }
    if found := "; ".join(f"{fault} {some(keys, 3)}" for fault, keys in faults.items() if keys):
        raise InputError(f"{path} does not suit this Vim's width, depth, patch size or states: {found}.")
    network.load_state_dict(weights)
