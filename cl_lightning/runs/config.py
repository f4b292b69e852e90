"""Finds configs by name, and merges them with their bases and overlays. It imports nothing slow."""

from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from cl_lightning.errors import InputError, blame, suggest
from cl_lightning.files import read_text

BUNDLED = Path(str(files("cl_lightning.configs")))
Settings = dict[str, Any]


def bundled() -> dict[str, str]:
    """Return each bundled config's name, and the comment that it starts with."""
    return {path.name: read_text(path).partition("\n")[0].lstrip("# ") for path in sorted(BUNDLED.glob("*.yaml"))}


def find(name: str, beside: Path = Path(), but: Sequence[Path] = ()) -> Path:
    """Find a config as a path from `beside`, else among the bundled ones. Its `.yaml` may be left off."""
    candidates = [folder / Path(file).expanduser() for folder in (beside, BUNDLED) for file in (name, f"{name}.yaml")]
    existing = [path.resolve() for path in candidates if path.is_file()]
    if not existing:
        raise InputError(f"There is no config {name}.{suggest(name, bundled())} `cl-lightning configs` lists them.")
    if usable := [path for path in existing if path not in but]:  # a user's digits.yaml may extend the bundled one
        return usable[0]
    raise InputError(f"{existing[0]} extends itself.")


def _layers(path: Path, children: tuple[Path, ...] = ()) -> Iterator[Settings]:
    with blame(f"{path} is not valid YAML", yaml.YAMLError):
        settings = yaml.safe_load(read_text(path)) or {}
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold `key: value` settings.")
    bases = settings.pop("extends", None) or []
    for base in bases if isinstance(bases, list) else [bases]:
        yield from _layers(find(str(base), path.parent, but=(*children, path)), (*children, path))
    yield settings


def merge(base: Any, overlay: Any) -> Any:
    """Merge mappings key by key. Anything else is replaced, and so is a class that the overlay swaps for another."""
    if not isinstance(base, dict) or not isinstance(overlay, dict):
        return overlay
    if "class_path" in base and overlay.get("class_path", base["class_path"]) != base["class_path"]:
        return overlay
    if "class_path" in base and not overlay.keys() & {"class_path", "init_args"}:
        overlay = {"init_args": overlay}  # as on the command line, `init_args` may be left out
    return base | {key: merge(base.get(key), value) for key, value in overlay.items()}


def load(names: Sequence[str]) -> Settings:
    """Merge configs in order, each after those that it `extends` and before its own part `for_benchmark`."""
    merged: Settings = {}
    for name in names:
        for layer in _layers(find(name)):
            special = layer.pop("for_benchmark", {})
            merged = merge(merged, layer)
            with blame(f"{name}: `data` and `for_benchmark` must be mappings", AttributeError, TypeError):
                merged = merge(merged, special.get(merged.get("data", {}).get("benchmark"), {}))
    if not isinstance(merged.get("model"), dict) or "class_path" not in merged["model"]:
        raise InputError(
            f"{names[0]} is an overlay: it names no model. Put it after an experiment such as --config digits.yaml, "
            "or give it a line `extends: digits.yaml`."
        )
    return merged


def flatten(settings: Any, key: str = "") -> Settings:
    """Return the settings by the names of their flags."""
    if not isinstance(settings, dict):
        return {key: settings}
    names = {name: key if name == "init_args" else f"{key}.{name}".lstrip(".") for name in settings}
    return {flag: value for name in settings for flag, value in flatten(settings[name], names[name]).items()}
