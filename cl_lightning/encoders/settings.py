"""Encoders as a run stores them: `{"class_path": ..., "init_args": {...}}`. This imports nothing slow."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cl_lightning.utils.classes import find_class
from cl_lightning.utils.errors import InputError, blame

if TYPE_CHECKING:
    from cl_lightning.encoders.encoder import Encoder

Settings = dict[str, Any]


def _class_of(settings: Settings) -> type[Encoder]:
    from cl_lightning.encoders.encoder import Encoder

    return find_class(settings["class_path"], Encoder)


def _arguments(settings: Settings) -> Settings:
    return settings.get("init_args") or {}


def _changed(settings: Settings, change: Callable[[Settings], Settings]) -> Settings:
    """Give each single encoder, in order, the arguments that `change` returns for its settings."""
    arguments = _arguments(settings)
    if "encoders" in arguments:
        changes = {"encoders": [_changed(part, change) for part in arguments["encoders"]]}
    else:
        changes = change(settings)
    return settings | {"init_args": arguments | changes}


def _singles(settings: Settings) -> list[Settings]:
    parts = _arguments(settings).get("encoders")
    return [settings] if parts is None else [single for part in parts for single in _singles(part)]


def restore(settings: Settings) -> Encoder:
    """Build the encoder. Its weights are not loaded yet."""
    arguments = _arguments(settings)
    if "encoders" in arguments:
        arguments = arguments | {"encoders": [restore(part) for part in arguments["encoders"]]}
    with blame(f"bad settings of {settings['class_path']}", TypeError):
        return _class_of(settings)(**arguments)


def _absolute_paths(settings: Settings) -> Settings:
    arguments, changes = _arguments(settings), {}
    scheme, _, folder = (arguments.get("model") or "").partition(":")
    if scheme == "local-dir":
        changes["model"] = f"local-dir:{Path(folder).expanduser().absolute()}"
    if (file := Path(arguments.get("pretrained") or "").expanduser()).is_file():
        changes["pretrained"] = str(file.absolute())
    return changes


def located(settings: Settings, copies: Sequence[Path] = ()) -> Settings:
    """Make the paths of local weights absolute, or point the settings at `copies` of them: one for each encoder."""
    settings, count = _changed(settings, _absolute_paths), len(_singles(settings))
    if not copies:
        return settings
    if len(copies) != count:
        raise InputError(f"--weights needs one path for each encoder, in their order: {count}, not {len(copies)}.")
    remaining = iter(copies)
    return _changed(settings, lambda single: restore(single).weights.moved_to(Path(next(remaining))))


def in_float32(settings: Settings) -> Settings:
    """Set `precision`, in each encoder that has one."""

    def change(single: Settings) -> Settings:
        is_settable = (
            "precision" in _arguments(single) or "precision" in inspect.signature(_class_of(single)).parameters
        )
        return {"precision": "float32"} if is_settable else {}

    return _changed(settings, change)
