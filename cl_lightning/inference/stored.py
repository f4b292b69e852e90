"""What predicting needs of a model, from a run's checkpoint or an export: `model.json` and `model.safetensors`."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from cl_lightning.runs.checkpoint import read_finished
from cl_lightning.runs.formats import DESCRIPTION, MISFITS, TENSORS, classifier_of, is_export
from cl_lightning.runs.upgrade import upgrade_description
from cl_lightning.utils.errors import InputError, blame
from cl_lightning.utils.files import check_format, read_text

FORMAT_VERSION = 3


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
    def read(cls, path: Path) -> StoredModel:
        return cls._from_export(path if path.is_dir() else path.parent) if is_export(path) else cls._from_run(path)

    @classmethod
    def _from_run(cls, run: Path) -> StoredModel:
        checkpoint = read_finished(run, or_earlier_task=True)[1]
        if not (backbone := checkpoint["backbone"]):
            module = checkpoint["settings"]["model"]["class_path"]
            raise InputError(f"{run} holds a {module}, which declares no `backbone` to predict with outside a run.")
        if not checkpoint["is_exportable"]:
            raise InputError(
                f"{run} was scored by logits that its checkpoint cannot reproduce, as when a hook replaces them. "
                "To predict and export, write the classifier as a Head that reads its buffers alone "
                "(docs/writing-a-method.md)."
            )
        with blame(f"{run} has layers that only its own mechanisms can run", *MISFITS):
            description, tensors = classifier_of(backbone).extract(checkpoint)
        results = checkpoint["results"]
        seen = results["classes"][: sum(results["task_sizes"][: checkpoint["task"] + 1])]
        return cls(run, {"backbone": backbone, "classes": seen} | description, tensors)

    @classmethod
    def _from_export(cls, folder: Path) -> StoredModel:
        with blame(f"{folder / DESCRIPTION} is damaged, or describes no model of cl-lightning", *MISFITS):
            description = json.loads(read_text(folder / DESCRIPTION))
            check_format(folder / DESCRIPTION, version := description.pop("format_version"), FORMAT_VERSION)
            sha256, count = description.pop("tensors_sha256"), description.pop("class_count")
            description["classes"] = _class_names(description["classes"], count)
            description = upgrade_description(description) if version < 3 else description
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

    def with_encoder(self, change: Callable[[dict[str, Any]], dict[str, Any]]) -> StoredModel:
        """Change where or how the encoder runs. Its weights' hash must still agree."""
        if not (encoder := self.description.get("encoder")):
            raise InputError(f"{self.path} holds all its weights, so it takes no others.")
        with blame(f"{self.path} names no encoder", *MISFITS):
            return replace(self, description=self.description | {"encoder": encoder | change(encoder)})

    def classifier(self, device: torch.device) -> Any:
        with blame(f"cannot run the model in {self.path}", *MISFITS), torch.random.fork_rng(devices=[]):
            return classifier_of(self.description["backbone"])(self.description, self.tensors, device)
