"""open_clip's models: their weights, with the activation and preprocessing that they were trained with, and text."""

import hashlib
import json
import pickle
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partialmethod
from pathlib import Path
from typing import Any
from unittest.mock import patch

import open_clip
import torch
from open_clip.pretrained import download_pretrained, download_pretrained_from_hf
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from tqdm import tqdm

from cl_lightning.utils.errors import InputError, blame, suggest
from cl_lightning.utils.files import file_sha256

PREPROCESSING = ("mean", "std", "interpolation", "resize_mode")
NO_TEXT = {"layers": 1, "width": 1, "heads": 1, "vocab_size": 1, "context_length": 1}  # open_clip insists on some


class _NoRandomStart(TorchFunctionMode):
    """Leaves new layers unfilled. Drawing weights that the file then replaces takes longer than reading it."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in ("uniform_", "normal_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        return function(*args, **kwargs or {})


def _without_copying() -> AbstractContextManager:
    """Have open_clip, which has no option for it, adopt the file's mapped tensors rather than copy them.

    That halves the peak memory of loading, and a tower that is never run is never read.
    """
    return patch.object(open_clip.CLIP, "load_state_dict", partialmethod(nn.Module.load_state_dict, assign=True))


def _adopt_visual(model: Any, path: str, **options: Any) -> None:
    weights = open_clip.factory.convert_state_dict(model, open_clip.factory.load_state_dict(path))
    open_clip.model.resize_pos_embed(weights, model)
    own = {key.removeprefix("visual."): value for key, value in weights.items() if key.startswith("visual.")}
    model.visual.load_state_dict(own, assign=True)


@dataclass(frozen=True)
class ClipWeights:
    """Nothing is downloaded, hashed or loaded until it is needed."""

    model: str
    pretrained: str
    image_size: int | None = None

    def __str__(self) -> str:
        return self.model if self._is_repository else f"{self.model} ({self.pretrained})"

    @property
    def _is_repository(self) -> bool:
        """Whether `model` names a folder that brings its own config and weights."""
        return self.model.startswith(("hf-hub:", "local-dir:"))

    @property
    def _architecture(self) -> str:
        return self.model if self._is_repository else self.model.replace("/", "-").removesuffix("-quickgelu")

    @property
    def _published(self) -> dict[str, Any]:
        return open_clip.get_pretrained_cfg(self._architecture, self.pretrained)

    @property
    def _quick_gelu(self) -> bool:
        """Published weights have their activation on record. For a file, the model's name gives it."""
        return self._published.get("quick_gelu", False) if self._published else self.model.endswith("-quickgelu")

    @cached_property
    def _recipe(self) -> dict[str, Any]:
        """open_clip's record of how the weights were trained, and where they are."""
        if self._is_repository:
            return {}
        if self._architecture not in (models := open_clip.list_models()):
            raise InputError(f"open_clip has no model {self.model!r}.{suggest(self.model, models)}")
        if self._published:
            return self._published
        tags = open_clip.list_pretrained_tags_by_model(self._architecture)
        if not Path(self.pretrained).is_file():
            raise InputError(
                f"{self.pretrained!r} is neither a file nor published weights of {self.model} ({', '.join(tags)})."
            )
        # A file says nothing of its training. The first published weights with its activation give the preprocessing.
        quick = self._quick_gelu
        recipes = (open_clip.get_pretrained_cfg(self._architecture, tag) for tag in tags)
        alike: dict[str, Any] = next((recipe for recipe in recipes if recipe.get("quick_gelu", False) == quick), {})
        return alike | {"quick_gelu": quick, "file": self.pretrained}

    @property
    def names(self) -> dict[str, str]:
        """open_clip's names for these weights, spelt one way and without folders. No file need be there."""
        if self.model.startswith("local-dir:"):
            names = {"model": f"local-dir:{Path(self.model.partition(':')[2]).name}", "pretrained": ""}
        elif self._is_repository:
            names = {"model": self.model, "pretrained": ""}
        else:
            model = f"{self._architecture}-quickgelu" if self._quick_gelu else self._architecture
            names = {"model": model, "pretrained": Path(self.pretrained).name}
        return names | ({"image_size": str(self.image_size)} if self.image_size else {})

    def moved_to(self, copy: Path) -> dict[str, str]:
        """Return the encoder's settings for a local copy of these weights. A file keeps their activation by name."""
        copy = copy.expanduser().absolute()
        if copy.is_dir():
            return {"model": f"local-dir:{copy}"}
        if not copy.is_file():
            raise InputError(f"--weights {copy} is neither a file nor a folder.")
        if self._is_repository:
            raise InputError(f"--weights must be a folder for {self}, with its open_clip_config.json.")
        return {"model": self.names["model"], "pretrained": str(copy)}

    @cached_property
    def _files(self) -> list[Path]:
        """The weights first, then whatever else decides the features."""
        scheme, _, place = self.model.partition(":")
        copy = "copy it into the Hugging Face cache" if scheme == "hf-hub" else "pass a copy as --weights"
        way_out = f"Without a network, {copy}"
        with blame(f"cannot get the weights of {self}. {way_out}. The cause", OSError, RuntimeError):
            if scheme == "local-dir":
                return sorted(path for path in Path(place).iterdir() if path.is_file())
            if scheme == "hf-hub":
                return [Path(download_pretrained_from_hf(place, name)) for name in (None, "open_clip_config.json")]
            return [Path(download_pretrained(self._recipe))]

    @cached_property
    def sha256(self) -> str:
        """The hash of the weights file, or of a repository's files' hashes."""
        digests = [file_sha256(path) for path in self._files]
        return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()

    @property
    def _options(self) -> dict[str, Any]:
        return {
            "force_quick_gelu": self._recipe.get("quick_gelu", False),
            "force_preprocess_cfg": {key: self._recipe[key] for key in PREPROCESSING if key in self._recipe},
            "force_image_size": self.image_size,
        }

    @cached_property
    def fingerprint(self) -> str:
        """All that decides the features: weights, architecture, activation and preprocessing, but no path."""
        architecture = None if self._is_repository else open_clip.get_model_config(self._architecture)
        return json.dumps([self.sha256, architecture, self._options], sort_keys=True)

    def _create(self, patched: AbstractContextManager, **changes: Any) -> Any:
        """Build the model in float32 on the CPU. open_clip reads tensors only, and runs no code from the file."""
        file = None if self._is_repository else str(self._files[0])
        faults = (OSError, EOFError, ImportError, RuntimeError, ValueError, SafetensorError, pickle.UnpicklingError)
        with blame(f"cannot load {file or 'the weights'} as {self.model}", *faults), patched, _NoRandomStart():
            with torch.random.fork_rng(devices=[]):  # or a run's random numbers would depend on what is cached
                options = self._options | changes
                model = open_clip.create_model(self._architecture, file, require_pretrained=True, **options)
            return model.float().eval().requires_grad_(False)

    def load(self) -> Any:
        return self._create(_without_copying())

    def load_visual(self) -> nn.Module:
        """Load the image tower alone."""
        return self._create(patch.object(open_clip.factory, "load_checkpoint", _adopt_visual), text_cfg=NO_TEXT).visual

    def tokenizer(self) -> Any:
        with blame(f"cannot get the tokenizer of {self.model}", OSError, ImportError):
            return open_clip.get_tokenizer(self._architecture)


BATCH = 32


def _without_padding(model: Any, tokens: Tensor) -> Tensor:
    """CLIP reads a text's last token, which sees none after it. So the padding, most of a prompt, can be cut off."""
    if type(model) is not open_clip.CLIP or model.attn_mask is None or model.text_pool_type != "argmax":
        return model.encode_text(tokens)
    length, positions, mask = int(tokens.argmax(1).max()) + 1, model.positional_embedding.data, model.attn_mask
    model.positional_embedding.data, model.attn_mask = positions[:length], mask[:length, :length]
    features = model.encode_text(tokens[:, :length])
    model.positional_embedding.data, model.attn_mask = positions, mask
    return features


def text_features(weights: ClipWeights, texts: Sequence[str]) -> Iterator[tuple[Sequence[str], Tensor]]:
    """Yield the texts in batches, with their features. They are few, so they take float32 on the CPU."""
    model, tokenize = weights.load(), weights.tokenizer()
    with tqdm(desc="Encoding class names", total=len(texts), unit=" names", delay=3, leave=False) as bar:
        for start in range(0, len(texts), BATCH):
            batch = list(texts[start : start + BATCH])
            yield batch, _without_padding(model, tokenize(batch))
            bar.update(len(batch))
