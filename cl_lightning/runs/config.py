"""Finds configs by name, and merges them with their bases and overlays. It imports nothing slow."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import yaml

from cl_lightning.runs.formats import CONFIG_HEADER
from cl_lightning.runs.upgrade import upgrade_config
from cl_lightning.tasks.scenario import BenchmarkName
from cl_lightning.utils.errors import InputError, blame, some, suggest
from cl_lightning.utils.files import read_text

BUNDLED = Path(__file__).parents[1] / "configs"
Settings = dict[str, Any]


class Merged(Settings):
    """Settings, with the file that gave each of them."""

    def __init__(self, settings: Settings, files: dict[str, Path]) -> None:
        super().__init__(settings)
        self.files = files


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, whose first value would be lost, and skips a key with nothing after it."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {key.value!r}")
        node.value = [(key, value) for key, value in node.value if not (value.tag.endswith("null") and not value.value)]
        return super().construct_mapping(node, deep)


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


def _layers(path: Path, children: tuple[Path, ...] = ()) -> Iterator[tuple[Path, Settings]]:
    with blame(f"{path} is not valid YAML", yaml.YAMLError):
        settings = yaml.load(text := read_text(path), _Loader) or {}
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold `key: value` settings.")
    if odd := [key for key in ("model", "data", "trainer") if not isinstance(settings.get(key, {}), dict)]:
        raise InputError(f"{path}: `{odd[0]}` must hold `key: value` settings.")
    for layer in upgrade_config(settings, is_resolved=CONFIG_HEADER in text and "data" in settings):
        bases = layer.pop("extends", None) or []
        for base in bases if isinstance(bases, list) else [bases]:
            yield from _layers(find(str(base), path.parent, but=(*children, path)), (*children, path))
        yield path, layer


def merge(base: Any, overlay: Any) -> Any:
    """Merge mappings key by key. Anything else is replaced, and so is a class that the overlay swaps for another."""
    if not isinstance(base, dict) or not isinstance(overlay, dict):
        return overlay
    if "class_path" in base and "class_path" in overlay:
        if not f".{base['class_path']}".endswith(f".{overlay['class_path']}"):  # a bare name is the same class
            return overlay
        overlay = overlay | {"class_path": base["class_path"]}
    if "class_path" in base and not overlay.keys() & {"class_path", "init_args"}:
        overlay = {"init_args": overlay}  # as on the command line, `init_args` may be left out
    return base | {key: merge(base.get(key), value) for key, value in overlay.items()}


def _kept(before: Settings, module: Settings, replaced: dict[str, list[str]], name: str) -> Settings:
    """Return the settings that a config's module keeps of the one that it replaces."""
    for path, keys in [*replaced.items(), (module["class_path"], [])]:
        if f".{path}".endswith(f".{before.get('class_path')}"):
            return {key: value for key, value in before.get("init_args", {}).items() if key in keys}
    raise InputError(f"{name} cannot follow a {before.get('class_path')}. Is it an overlay for another backbone?")


def _apply(merged: Settings, layer: Settings, name: str, last_on: Settings) -> Settings:
    """Merge one layer in, and refuse the mistakes that would otherwise change nothing.

    `last_on` keeps each mechanism's settings from when it was last on, for `true` to bring back.
    """
    known = merged.get("mechanisms", {})
    if layer.get("mechanisms", {}) is None:
        layer["mechanisms"] = dict.fromkeys(known)
    if (replaced := layer.pop("replaces", None)) and "model" in merged:
        layer["model"] = merge(layer["model"], {"init_args": _kept(merged["model"], layer["model"], replaced, name)})
    named = layer.get("mechanisms", {})
    if not isinstance(named, dict):
        raise InputError(f"{name}: `mechanisms` must map a name to each mechanism, or to null to switch it off.")
    last_on |= {key: value for key, value in known.items() if value}
    back_on = {}
    for key, value in named.items():
        if value is True:
            if key not in last_on:
                raise InputError(
                    f"{name} switches {key!r} back on, but the configs before it have no such mechanism. "
                    "Is it an overlay for another backbone?"
                )
            back_on[key] = last_on[key]
        if value is None and key not in known and (hint := suggest(key, known)):
            raise InputError(f"{name} switches off {key!r}, but there is no such mechanism.{hint}")
        if isinstance(value, dict) and "class_path" not in value and not known.get(key):
            raise InputError(
                f"{name} changes the mechanism {key!r}, which the configs before it lack or switch off. "
                f"Reorder them, or give it a class_path.{suggest(key, known.keys() - {key})}"
            )
    return merge(merged, layer | {"mechanisms": named | back_on} if back_on else layer)


def load(names: Sequence[str]) -> Merged:
    """Merge configs in order, each after those that it `extends` and before its own part `for_benchmark`."""
    merged: Settings = {}
    last_on: Settings = {}
    files: dict[str, Path] = {}
    asked_for: dict[str, str] = {}  # mechanisms that a config switched on with `true`, and its name
    replacer = None  # the config that last chose a module by `replaces`
    for name in names:
        layers = list(_layers(find(name)))
        if not merged and not any("class_path" in flatten(layer.get("model")) for _, layer in layers):
            raise InputError(
                f"{name} is an overlay: it names no model. Put it after an experiment such as --config digits.yaml, "
                "or give it a line `extends: digits.yaml`."
            )
        for path, layer in layers:
            special = layer.pop("for_benchmark", {})
            if not isinstance(special, dict) or special.keys() - set(get_args(BenchmarkName)):
                raise InputError(f"{name}: the keys of `for_benchmark` must be among {some(get_args(BenchmarkName))}.")
            if replacer not in (None, name) and "replaces" not in layer and "class_path" in layer.get("model", {}):
                raise InputError(f"{replacer} is an overlay, and {name} would undo it. Put it after that one.")
            replacer = name if "replaces" in layer else replacer
            given = flatten(layer)  # before it takes in what it keeps of the earlier layers
            merged = _apply(merged, layer, name, last_on)
            named = layer.get("mechanisms", {})
            for key, asker in asked_for.items():
                if asker != name and named.get(key, True) is None:
                    raise InputError(f"{name} switches off {key!r}, which {asker} asks for. Put that one last.")
            asked_for |= {key: name for key, value in named.items() if value is True}
            own = special.get(flatten(merged).get("data.benchmark"), {})
            merged = _apply(merged, own, name, last_on)
            files |= dict.fromkeys(given | flatten(own), path)
    return Merged(merged, files)


def run_name(configs: Sequence[str]) -> str:
    return "+".join(Path(name).stem for name in configs)


def flatten(settings: Any, key: str = "") -> Settings:
    """Return the settings by the names of their flags."""
    if not isinstance(settings, dict):
        return {key: settings}
    names = {name: key if name == "init_args" else f"{key}.{name}".lstrip(".") for name in settings}
    return {flag: value for name in settings for flag, value in flatten(settings[name], names[name]).items()}
