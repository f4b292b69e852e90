"""Features folders: `train.safetensors` and `test.safetensors`, as docs/data.md describes them."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from cl_lightning.data.source import Source, numbered
from cl_lightning.errors import InputError, blame
from cl_lightning.files import check_format, replacing
from cl_lightning.tasks.samples import FeatureOrigin, Samples

FORMAT_VERSION = 1
SPLITS = ("train", "test")
ENCODER_KEYS = ("model", "pretrained", "image_size", "sha256")


def feature_files(folder: Path) -> list[Path]:
    return [folder / f"{split}.safetensors" for split in SPLITS]


def _read_split(path: Path) -> tuple[Samples, list[str], FeatureOrigin]:
    with blame(f"cannot read {path}", OSError, SafetensorError, ValueError), safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        check_format(path, int(metadata.get("format_version", 1)), FORMAT_VERSION)
        if missing := [key for key in ("classes", "model", "pretrained") if key not in metadata]:
            raise InputError(f"{path} lacks the metadata {', '.join(missing)}.")
        classes, prompts = json.loads(metadata["classes"]), json.loads(metadata.get("prompts", "[]"))
        texts = dict(zip(prompts, file.get_tensor("text").float(), strict=True)) if prompts else {}
        outputs = {name: file.get_tensor(name) for name in ["features", *json.loads(metadata.get("inner", "[]"))]}
        labels, depth = file.get_tensor("labels").long(), int(metadata.get("blocks", 0))
        ids = file.get_tensor("ids") if "ids" in set(file.keys()) else None
    for name, values in outputs.items():
        if values.ndim != 2 or labels.shape != values.shape[:1]:
            raise InputError(f"{path} has {name} of shape {list(values.shape)} for {list(labels.shape)} labels.")
    features = torch.cat(list(outputs.values()), dim=1)
    if ((labels < 0) | (labels >= len(classes))).any():
        raise InputError(f"{path} has labels outside its {len(classes)} classes.")
    if not features.isfinite().all():
        raise InputError(f"{path} has features that are not finite.")
    samples = numbered(path.stem, labels, features) if ids is None else Samples(labels, ids, features)
    encoder = {key: metadata[key] for key in ENCODER_KEYS if key in metadata}
    return (
        samples,
        classes,
        FeatureOrigin(encoder, texts, path.parent, {k: x.shape[1] for k, x in outputs.items()}, depth),
    )


def read_features(folder: Path) -> Source:
    (train, classes, origin), (test, test_classes, test_origin) = map(_read_split, feature_files(folder))
    if classes != test_classes or (origin.encoder, origin.widths) != (test_origin.encoder, test_origin.widths):
        raise InputError(f"train.safetensors and test.safetensors in {folder} differ in their classes or encoder.")
    return Source(classes, train, test, origin)


def write_features(folder: Path, classes: list[str], splits: list[Samples], origin: FeatureOrigin) -> None:
    """Write the training and the test features, with the prompts' features, so that training needs no weights."""
    metadata = origin.encoder | {
        "format_version": str(FORMAT_VERSION),
        "classes": json.dumps(classes),
        "prompts": json.dumps(list(origin.texts)),
        "blocks": str(origin.depth),
        "inner": json.dumps(list(origin.widths)[1:]),
    }
    text = torch.stack(list(origin.texts.values()))
    for path, samples in zip(feature_files(folder), splits, strict=True):
        parts = torch.as_tensor(samples.items).split(list(origin.widths.values()), dim=1)
        tensors = {name: part.contiguous() for name, part in zip(origin.widths, parts, strict=True)}
        with replacing(path) as partial:  # `save_file` would make it readable by its owner alone
            partial.write_bytes(save(tensors | {"labels": samples.labels, "ids": samples.ids, "text": text}, metadata))
