"""Features folders: `train.safetensors` and `test.safetensors`, as docs/data.md describes them."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from cl_lightning.data.framing import framing_of
from cl_lightning.data.sources.source import Source, canonical, numbered
from cl_lightning.tasks.samples import KINDS, FeatureOrigin, Layers, Samples
from cl_lightning.utils.errors import InputError, blame
from cl_lightning.utils.files import check_format, replacing
from cl_lightning.utils.tables import empty_table

FORMAT_VERSION = 1
SPLITS = ("train", "test")
ENCODER_KEYS = ("model", "pretrained", "image_size", "normalise", "merge_from", "framing", "sha256")
KEY_BYTES = 32  # of an image's hash, by which `learn` and `test` know it in either form
FAULTS = (OSError, SafetensorError, ValueError)
BLOCK_NUMBERS = 2**20  # larger blocks would each get fresh memory from the system, which is slow


def feature_files(folder: Path) -> list[Path]:
    return [folder / f"{split}.safetensors" for split in SPLITS]


@dataclass(frozen=True, slots=True, eq=False)
class Block:
    """Consecutive rows of a file."""

    path: Path
    outputs: list[str]
    rows: slice


@lru_cache(maxsize=2)
def _contents(block: Block) -> np.ndarray:
    """The file is opened anew for each block, or all that was read of it would stay in memory beside the copy."""
    with blame(f"cannot read {block.path}", *FAULTS), safe_open(block.path, "pt") as file:
        features = torch.cat([file.get_slice(name)[block.rows] for name in block.outputs], dim=1).float().numpy()
    if not np.isfinite(features).all():
        raise InputError(f"{block.path} has features that are not finite.")
    return features


@dataclass(frozen=True, slots=True)
class FeatureRow:
    block: Block
    row: int

    def __str__(self) -> str:
        return f"{self.block.path} (row {self.block.rows.start + self.row})"

    def content(self) -> bytes:
        return _contents(self.block)[self.row].tobytes()


def _read_layers(metadata: dict[str, str]) -> tuple[Layers, ...]:
    """Without `layers`, the folder is of one ViT with a class token, and `blocks` is its depth."""
    if "layers" not in metadata:
        depth = int(metadata.get("blocks", 0))
        return (Layers("", depth, KINDS if depth else ()),)
    with suppress(TypeError, ValueError):
        if listed := json.loads(metadata["layers"]):
            return tuple(Layers(str(prefix), int(depth), tuple(kinds)) for prefix, depth, kinds in listed)
    raise ValueError("`layers` must be a JSON list with a prefix, a depth and a list of kinds for each encoder")


def _read_split(path: Path) -> tuple[Samples, list[str], FeatureOrigin]:
    """Read the labels, and leave the features in their file."""
    with blame(f"cannot read {path}", *FAULTS), safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        check_format(path, int(metadata.get("format_version", 1)), FORMAT_VERSION)
        if missing := [key for key in ("classes", "model", "pretrained") if key not in metadata]:
            raise InputError(f"{path} lacks the metadata {', '.join(missing)}.")
        classes, prompts = json.loads(metadata["classes"]), json.loads(metadata.get("prompts", "[]"))
        texts = dict(zip(prompts, file.get_tensor("text").float().clone(), strict=True)) if prompts else {}
        outputs = ["features", *json.loads(metadata.get("inner", "[]"))]
        shapes = {name: file.get_slice(name).get_shape() for name in outputs}
        framing_of(metadata)
        version = int(metadata.get("encoding_version", 1))
        labels, layers = file.get_tensor("labels").long(), _read_layers(metadata)
        optional = {name: file.get_tensor(name) for name in ("ids", "scenes") if name in set(file.keys())}
        hashes = file.get_tensor("keys") if "keys" in set(file.keys()) else torch.empty(0, dtype=torch.uint8)
    for name, shape in shapes.items():
        if len(shape) != 2 or list(labels.shape) != shape[:1]:
            raise InputError(f"{path} has {name} of shape {shape} for {list(labels.shape)} labels.")
    for name, numbers in optional.items():
        if (numbers.shape, numbers.dtype) != (labels.shape, torch.long):
            raise InputError(f"{path} must have one 64-bit integer in `{name}` for each label.")
    if len(hashes) and (hashes.shape, hashes.dtype) != ((len(labels), KEY_BYTES), torch.uint8):
        raise InputError(f"{path} must have {KEY_BYTES} bytes in `keys` for each label.")
    if not isinstance(classes, list) or not all(isinstance(name, str) for name in classes):
        raise InputError(f"{path} must name its `classes`, in a JSON list of strings.")
    if not all(text.isfinite().all() for text in texts.values()):
        raise InputError(f"{path} has features of prompts that are not finite.")
    if ((labels < 0) | (labels >= len(classes))).any():
        raise InputError(f"{path} has labels outside its {len(classes)} classes.")
    widths = {name: shape[1] for name, shape in shapes.items()}
    size = 1 + BLOCK_NUMBERS // max(1, sum(widths.values()))
    blocks = [Block(path, outputs, slice(start, start + size)) for start in range(0, len(labels), size)]
    rows = [FeatureRow(blocks[row // size], row % size) for row in range(len(labels))]
    ids = optional["ids"] if "ids" in optional else numbered(path.stem, labels, rows).ids
    samples = Samples(labels, ids, rows, [key.tobytes() for key in hashes.numpy()], optional.get("scenes", ids))
    encoder = {key: metadata[key] for key in ENCODER_KEYS if key in metadata}
    return samples, [*map(canonical, classes)], FeatureOrigin(encoder, texts, path.parent, widths, layers, version)


def read_features(folder: Path) -> Source:
    (train, classes, origin), (test, test_classes, test_origin) = map(_read_split, feature_files(folder))
    if classes != test_classes or (origin.encoder, origin.widths) != (test_origin.encoder, test_origin.widths):
        raise InputError(f"train.safetensors and test.safetensors in {folder} differ in their classes or encoder.")
    return Source(classes, train, test, origin)


def encoder_of(folder: Path) -> str | None:
    """Name the model whose features a folder holds, if any. A damaged file is left for `read_features` to report."""
    with suppress(*FAULTS), safe_open(feature_files(folder)[0], "pt") as file:
        return (file.metadata() or {}).get("model")
    return None


def refuse_overwriting(folder: Path) -> None:
    """Only the first half of a features folder, which an interrupted `encode` leaves, may be written again."""
    train, test = feature_files(folder)
    if test.exists():
        raise InputError(f"{folder} holds features already. Pass another --out.")
    if train.exists():
        with blame(f"{train} is in the way. Pass another --out. The cause", *FAULTS), safe_open(train, "pt") as file:
            if not {"format_version", "prompts"} <= (file.metadata() or {}).keys():
                raise ValueError("`encode` did not write it")


def write_features(
    folder: Path, classes: list[str], splits: list[Samples], table: Tensor, origin: FeatureOrigin
) -> None:
    """Write the rows of `table`, one split after the other, with the prompts' features: training needs no weights."""
    metadata = origin.encoder | {
        "format_version": str(FORMAT_VERSION),
        "classes": json.dumps(classes),
        "prompts": json.dumps(list(origin.texts)),
        "layers": json.dumps(origin.layers),
        "encoding_version": str(origin.version),
        "inner": json.dumps([name for name in origin.widths if name != "features"]),
    }
    text = {"text": torch.stack(list(origin.texts.values()))} if origin.texts else {}
    sizes = [len(samples) for samples in splits]
    for path, samples, rows in zip(feature_files(folder), splits, table.split(sizes), strict=True):
        parts = rows.split(list(origin.widths.values()), dim=1)
        tensors = {name: empty_table(*x.shape).copy_(x) for name, x in zip(origin.widths, parts, strict=True)}
        with blame(f"cannot write {path}", *FAULTS), replacing(path) as partial:
            partial.touch()
            mode = partial.stat().st_mode  # `save_file` makes it readable by its owner alone
            about = {"labels": samples.labels, "ids": samples.ids, "scenes": samples.scenes.clone()} | text
            about["keys"] = torch.from_numpy(
                np.frombuffer(b"".join(samples.keys), np.uint8).reshape(-1, KEY_BYTES).copy()
            )
            save_file(tensors | about, partial, metadata)
            partial.chmod(mode)
