"""What predicting needs of a model, from a run's checkpoint or an export: `model.json` and `model.safetensors`."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from cl_lightning.runs.checkpoint import read_finished
from cl_lightning.runs.formats import DESCRIPTION, TENSORS, is_export
from cl_lightning.utils.errors import InputError, blame
from cl_lightning.utils.files import check_format, read_text

FORMAT_VERSION = 2  # version 1 has no `framing`, and crops
BACKBONES = {"ClipModule": "clip", "VimModule": "vim"}
# A file picks one of these by its key, and names no code itself. Each takes seconds to import.
CLASSIFIERS = {
    "clip": "cl_lightning.clip.classifier:ClipClassifier",
    "vim": "cl_lightning.vim.classifier:VimClassifier",
}
MISFITS = (KeyError, TypeError, ValueError, RuntimeError, AttributeError)


def _class_names(given: object, count: int) -> list[str]:
    """Users may edit the names. A whole number without quotes is its digits."""
    if not isinstance(given, list) or not all(type(name) in (str, int) for name in given):
        raise ValueError("`classes` must be a list of names in quotes")
    names = [str(name) for name in given]
    if not len(names) == len(set(names)) == count:
        raise ValueError(f"`classes` must list {count} different names")
    return names


@dataclass(frozen=True)
class StoredModel:
    """docs/own-images.md describes both parts."""

    path: Path
    description: dict[str, Any]
    tensors: dict[str, Tensor]

    @classmethod
    def read(cls, path: Path) -> "StoredModel":
        return cls._from_export(path if path.is_dir() else path.parent) if is_export(path) else cls._from_run(path)

    @classmethod
    def _from_run(cls, run: Path) -> "StoredModel":
        checkpoint = read_finished(run)[1]
        module = checkpoint["settings"]["model"]["class_path"]
        if not module.startswith("cl_lightning.") or not (backbone := BACKBONES.get(module.rpartition(".")[2])):
            raise InputError(f"{run} holds a {module}. Only {' and '.join(BACKBONES)} can predict outside a run.")
        with blame(f"{run} has layers that only its own mechanisms can run", *MISFITS):
            description, tensors = resolve_name(CLASSIFIERS[backbone]).extract(checkpoint)
        return cls(run, {"backbone": backbone, "classes": checkpoint["results"]["classes"]} | description, tensors)

    @classmethod
    def _from_export(cls, folder: Path) -> "StoredModel":
        with blame(f"{folder / DESCRIPTION} is damaged, or describes no model of cl-lightning", *MISFITS):
            description = json.loads(read_text(folder / DESCRIPTION))
            check_format(folder / DESCRIPTION, description.pop("format_version"), FORMAT_VERSION)
            sha256, count = description.pop("tensors_sha256"), description.pop("class_count")
            description["classes"] = _class_names(description["classes"], count)
        with blame(f"cannot read {folder / TENSORS}", OSError):
            content = (folder / TENSORS).read_bytes()
        if hashlib.sha256(content).hexdigest() != sha256:
            raise InputError(f"{folder / TENSORS} is damaged, or belongs to another {DESCRIPTION}.")
        with blame(f"cannot read {folder / TENSORS}", safetensors.SafetensorError):
            return cls(folder, description, safetensors.torch.load(content))

    def write(self, folder: Path) -> None:
        content = safetensors.torch.save({name: x.contiguous().clone() for name, x in self.tensors.items()})
        checks = {
            "class_count": len(self.description["classes"]),
            "tensors_sha256": hashlib.sha256(content).hexdigest(),
        }
        (folder / TENSORS).write_bytes(content)
        text = json.dumps({"format_version": FORMAT_VERSION} | self.description | checks, indent=1)
        (folder / DESCRIPTION).write_text(text + "\n", encoding="utf-8")

    def with_encoder(self, **settings: str) -> "StoredModel":
        """Change where or how the CLIP encoder runs. Its weights' hash must still agree."""
        return replace(self, description=self.description | {"encoder": self.description["encoder"] | settings})

    def with_weights(self, copy: Path) -> "StoredModel":
        from cl_lightning.encoders.open_clip import ClipWeights  # open_clip takes a while to import

        if not (encoder := self.description.get("encoder")):
            raise InputError(f"{self.path} holds all its weights, so it takes no others.")
        with blame(f"{self.path} names no encoder", *MISFITS):
            return self.with_encoder(**ClipWeights(encoder["model"], encoder["pretrained"]).moved_to(copy))

    def classifier(self, device: torch.device) -> Any:
        with blame(f"cannot run the model in {self.path}", *MISFITS), torch.random.fork_rng(devices=[]):
            return resolve_name(CLASSIFIERS[self.description["backbone"]])(self.description, self.tensors, device)
