"""The encoder of `folder.yaml` is only a default. It gives way to settings that are meant for another one."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import yaml

from cl_lightning import heads
from cl_lightning.data.sources.features import encoder_of
from cl_lightning.runs.config import BUNDLED, Settings, flatten

FOLDER = (BUNDLED / "folder.yaml").resolve()


def _flagged(flags: Sequence[str]) -> Settings:
    """Return the flags' values by name. What is wrong with them is left for the parser to report."""
    found: Settings = {}
    for flag, following in zip(flags, [*flags[1:], ""], strict=False):
        if flag.startswith("--"):
            key, equals, text = flag.removeprefix("--").partition("=")
            key, value = key.replace(".init_args", ""), text if equals else following
            with suppress(yaml.YAMLError):
                found |= flatten(yaml.safe_load(value) if value == "null" or value.startswith("{") else value, key)
    return found


def _class_name(given: Settings, key: str, default: str) -> str:
    return str(given.get(f"{key}.class_path", given.get(key, default))).rpartition(".")[2]


def _asks_for_another(given: Settings, model: str, head: str) -> bool:
    if _class_name(given, "model.encoder", "Encoder") != "Encoder":
        return True
    if "model.encoder.model" in given:
        return given["model.encoder.model"] != model
    root = given.get("data.root")
    return (
        given.get("model.encoder.pretrained") not in (None, model.partition(".")[2])
        or bool(given.keys() & {"model.prompt", "model.logit_scale"})
        or head == "None"  # which is zero-shot
        or getattr(getattr(heads, head, None), "needs_text", False)
        or bool(root and encoder_of(Path(str(root)).expanduser()) not in (None, model))
    )


def give_way(settings: Settings, flags: Sequence[str]) -> None:
    """Remove what `folder.yaml` says of the encoder if the user's settings name another, or need text.

    `Encoder`'s own defaults then apply, and those are CLIP's.
    """
    files, values = getattr(settings, "files", {}), flatten(settings)
    defaults = [key for key, file in files.items() if file == FOLDER and key.startswith("model.encoder.")]
    if not defaults or "model.encoder.model" not in values:
        return
    given = {key: x for key, x in values.items() if not files.get(key, FOLDER).is_relative_to(FOLDER.parent)}
    default = flatten(yaml.safe_load(FOLDER.read_text()))["model.encoder.model"]
    given |= _flagged(flags)
    head = _class_name(given, "model.head", _class_name(values, "model.head", "None"))
    if _asks_for_another(given, default, head):
        for key in defaults:
            settings["model"]["init_args"]["encoder"]["init_args"].pop(key.rpartition(".")[2], None)
