"""What makes two runs the same, as far as their settings and results tell. It imports nothing slow."""

from typing import Any

from cl_lightning.runs.config import Settings, flatten

# The Trainer's settings that change what is learnt. The others may differ when a run resumes.
LEARNING = ("precision", "accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm")
# These may differ too. Images, lists and weights are known by their contents, wherever they have moved.
PLACES = ("data.root", "data.split_file", "data.class_order", "model.pretrained")
FREE = (
    *PLACES,
    "model.encoder.model",
    "model.encoder.pretrained",
    "data.workers",
    "data.skip_unreadable",
    "model.scan",
)
ORDER = "the order of mechanisms"


def _without_places(value: Any) -> Any:
    """Encoders side by side are a list, whose names and files are as free as one encoder's."""
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        return value
    return [{key: x for key, x in flatten(each).items() if f"model.encoder.{key}" not in FREE} for each in value]


def that_matter(settings: Settings) -> Settings:
    """Return a run's resolved settings by the names of their flags, without the Trainer's that change nothing."""
    return flatten(settings | {"trainer": {key: settings["trainer"][key] for key in LEARNING}})


def essence(settings: Settings) -> Settings:
    """Return what must be equal in two runs for them to be the same."""
    order = [name for name, value in settings.get("mechanisms", {}).items() if value]
    fixed = {key: _without_places(x) for key, x in that_matter(settings).items() if x is not None and key not in FREE}
    return fixed | {ORDER: order}


def portable(settings: Settings) -> Settings:
    """Leave out the scan's back end, which `test` and `learn` must not take over on another machine."""
    kept = {key: value for key, value in settings["model"].get("init_args", {}).items() if key != "scan"}
    return settings | {"model": settings["model"] | {"init_args": kept}}


def differences(first: Settings, second: Settings) -> list[str]:
    """Name the settings in which two essences differ."""
    keys = [key for key in first | second if first.get(key) != second.get(key)]
    return [key for key in keys if key != ORDER] or keys


def weight_differences(first: dict[str, str], second: dict[str, str]) -> list[str]:
    """Name what differs between two descriptions of pretrained weights."""
    # A features folder need not have a hash, and a checkpoint with all weights needs no file to take one of.
    keys = (first.keys() | second.keys()) - ({"sha256"} - (first.keys() & second.keys()))
    if "sha256" in keys and first["sha256"] == second["sha256"]:  # a file or a folder may have been renamed
        keys -= {"pretrained", "model"} if first["model"].startswith("local-dir:") else {"pretrained"}
    return sorted(key for key in keys if first.get(key) != second.get(key))
