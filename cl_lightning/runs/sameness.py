"""Whether a stored run is the one that is asked for."""

from pathlib import Path

from cl_lightning.errors import InputError, some
from cl_lightning.runs.config import Settings, flatten
from cl_lightning.runs.results import Results, scenario, sources
from cl_lightning.tasks import Mechanism, TaskModule

# The Trainer's settings that change what is learnt. The others may differ when a run resumes.
LEARNING = ("precision", "accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm")
# These may differ too. Images, lists and weights are known by their contents, wherever they have moved.
PLACES = ("data.root", "data.split_file", "data.class_order", "model.pretrained")
FREE = (*PLACES, "model.encoder.model", "model.encoder.pretrained", "data.workers")
OTHER_IMAGES = "began on other data, or its images have changed (data.root, data.split_file)"


def differences(saved: Settings, given: Settings) -> list[str]:
    """Name the settings that would make another run of it."""
    old, new = (flatten(each | {"trainer": {key: each["trainer"][key] for key in LEARNING}}) for each in (saved, given))
    keys = [key for key in old | new if old.get(key) != new.get(key) and key not in FREE]
    orders = {tuple(name for name, value in each.get("mechanisms", {}).items() if value) for each in (saved, given)}
    return keys or ["the order of mechanisms"] * (len(orders) > 1)


class SameWeights(Mechanism[TaskModule]):
    """Refuses pretrained weights other than a stored run's, before any image is encoded."""

    def __init__(self, path: Path, reported: Results) -> None:
        self.path, self.reported = path, reported

    def on_build(self, module: TaskModule) -> None:
        weights, now = self.reported["provenance"]["weights"], module.describe()
        # A features folder need not have a hash, and a checkpoint with all weights needs no file to take one of.
        keys = (weights.keys() | now.keys()) - ({"sha256"} - (weights.keys() & now.keys()))
        if "sha256" in keys and weights["sha256"] == now["sha256"]:  # a file or a folder may have been renamed
            keys -= {"pretrained", "model"} if weights["model"].startswith("local-dir:") else {"pretrained"}
        if odd := [key for key in keys if weights.get(key) != now.get(key)]:
            raise InputError(f"{self.path} was trained on weights with another {some(sorted(odd))}.")


def change_since(stored: Results, module: TaskModule) -> str | None:
    """Say what is no longer as it was when a run began, apart from the settings, the weights and the images' bytes."""
    then, now = stored["provenance"], sources(module)
    if then.get("learnt_from") != now["learnt_from"]:
        return "began from another model"
    if scenario(stored) != module.scenario:
        return "began with other classes, or another order of them (data.root, data.class_order)"
    return OTHER_IMAGES if then["split_hash"] != now["split_hash"] else None
