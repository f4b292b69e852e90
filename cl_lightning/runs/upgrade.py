"""Brings what earlier releases stored, and their users typed, up to date. No other module knows the past.

It imports nothing slow. When a class moves, or gains an argument, add it to the tables here: a test enforces this.
"""

import logging
import re
from collections.abc import Sequence
from typing import Any

from cl_lightning.tasks.titles import method_title

Settings = dict[str, Any]
log = logging.getLogger(__name__)

ENCODER = "cl_lightning.encoders.Encoder"
# Old class paths, and today's. The last part is also the key of a callback's state in a checkpoint.
MOVED = {"cl_lightning.clip.ClipEncoder": ENCODER, "ClipEncoder": ENCODER}
# Arguments that stored settings may lack, by class path or as `data`, with the value that does what was done then.
ADDED: dict[str, Settings] = {
    "data": {"workers": None, "selection_share": None, "duplicates": None, "framing": None, "skip_unreadable": False},
    "cl_lightning.vim.VimModule": {"scan": None},
    ENCODER: {"normalise": True, "merge_from": None},
}
CLIP, VIM, FROZEN = "cl_lightning.clip.ClipModule", "cl_lightning.vim.VimModule", "cl_lightning.frozen.FrozenModule"
DEEP_HEAD, DEEP_HEAD_MECHANISM = "cl_lightning.heads.DeepHead", ("cl_lightning.callbacks.DeepHead", "DeepHead")
# The deep head was a mechanism on an idle ClipModule, which took these settings to no effect.
IDLE = ("alphas", "random_start", "lr", "hierarchical_lr", "milestones", "epochs", "extra_epochs")
# For results that do not name their method. Later mechanisms need no entry.
TITLES = {"GaussianReplay": "replay", "GfmFusion": "GFM", "Hlm": "HLM", "SparseLoss": "sparse loss"}
TITLES |= {"CentreLoss": "centre loss", "RapfFusion": "fusion", "HardPairs": "hard pairs", "Er": "ER", "Lucir": "LUCIR"}
TITLES |= {"XDer": "X-DER", "Ewc": "EWC", "Si": "SI", "Mas": "MAS", "LwfAbc": "LwF-ABC", "InfSsm": "Inf-SSM"}
ASSUMED_IMAGES = 100  # behind each Gaussian of a version 1 checkpoint, which did not count them


def _with_classes_upgraded(settings: Any, added: dict[str, Settings]) -> Any:
    if isinstance(settings, list):
        return [_with_classes_upgraded(each, added) for each in settings]
    if not isinstance(settings, dict):
        return settings
    settings = {key: _with_classes_upgraded(value, added) for key, value in settings.items()}
    if isinstance(path := settings.get("class_path"), str):
        settings["class_path"] = path = MOVED.get(path, path)
        if path in added:
            settings["init_args"] = added[path] | settings.get("init_args", {})
    return settings


def _deep_head_arguments(mechanism: Settings) -> Settings:
    """Turn the deep head's settings as a mechanism into the module's."""
    own = {key: value for key, value in mechanism.get("init_args", mechanism).items() if key != "class_path"}
    module = {"learn_held_out": own.pop("learn_held_out")} if "learn_held_out" in own else {}
    return module | {"head": {"class_path": DEEP_HEAD, "init_args": own}}


def _deep_head_key(mechanisms: Settings) -> str | None:
    named = (key for key, x in mechanisms.items() if isinstance(x, dict) and x.get("class_path") in DEEP_HEAD_MECHANISM)
    return next(named, None)


def upgrade(settings: Settings) -> Settings:
    """Return a stored run's resolved settings as this release would have resolved them."""
    settings = _with_classes_upgraded(settings | {"data": ADDED["data"] | settings["data"]}, ADDED)
    if key := _deep_head_key(mechanisms := settings.get("mechanisms", {})):
        kept = {name: value for name, value in settings["model"]["init_args"].items() if name not in IDLE}
        settings["model"] = {"class_path": FROZEN, "init_args": kept | _deep_head_arguments(mechanisms[key])}
        settings["mechanisms"] = dict.fromkeys(name for name in mechanisms if name != key)
    return settings


def upgrade_config(layer: Settings, is_resolved: bool) -> list[Settings]:
    """Return the layers that do today what a config did: a user's, or the resolved one of a run."""
    if is_resolved:  # the oldest runs cropped all images and kept all duplicates, as benchmarks still do
        is_oldest = "framing" not in layer["data"] and not layer["data"].get("benchmark")
        return [upgrade(layer), {"data": {"framing": "crop", "duplicates": "keep"} if is_oldest else {}}]
    layer = _with_classes_upgraded(layer, added={})
    if not isinstance(mechanisms := layer.get("mechanisms"), dict):
        return [layer]
    if mechanisms.get("deep_head") in (True, *DEEP_HEAD_MECHANISM):
        mechanisms["deep_head"] = {"class_path": "DeepHead"}
    if key := _deep_head_key(mechanisms):
        return [layer, {"extends": "deep_head.yaml", "model": _deep_head_arguments(mechanisms.pop(key))}]
    if (old := mechanisms.get("deep_head", True)) is None or (isinstance(old, dict) and "class_path" not in old):
        del mechanisms["deep_head"]
        return [layer, {"model": {"head": None} if old is None else _deep_head_arguments(old)}]
    return [layer]


def upgrade_flags(settings: Settings, flags: Sequence[str]) -> list[str]:
    """For a FrozenModule, rename the deep head's flags. Remove those of training, also from `settings`."""
    if settings["model"].get("class_path") != FROZEN:
        return list(flags)
    kept: list[str] = []
    idle = [name for name in IDLE if settings["model"].get("init_args", {}).pop(name, None) is not None]
    remaining = iter(flags)
    for flag in remaining:
        if match := re.match(rf"--model\.(?:init_args\.)?({'|'.join(IDLE)})(=|$)", flag):
            idle.append(match[1])
            if not match[2]:
                next(remaining, None)
        else:
            flag = re.sub(r"^--mechanisms\.deep_head\.(init_args\.)?(?=learn_held_out)", "--model.", flag)
            kept.append(re.sub(r"^--mechanisms\.deep_head\b", "--model.head", flag))
    if idle:
        log.warning("A head is fitted in one step, so it ignores %s.", ", ".join(f"model.{name}" for name in idle))
    return kept


def _title(settings: Settings, provenance: dict[str, Any]) -> str:
    model, titles = settings["model"], []
    for each in filter(None, settings.get("mechanisms", {}).values()):
        is_bundled = (path := str(each["class_path"])).startswith("cl_lightning.")
        if title := TITLES.get(path.rpartition(".")[2]) if is_bundled else path:
            titles.append("Inf-SSM+" if title == "Inf-SSM" and each["init_args"]["b_weight"] else title)
    if model["class_path"] == FROZEN:
        return "Deep head without inner tokens" if provenance.get("inner_tokens") == [] else "Deep head"
    is_zero_shot = not titles and not any(model.get("init_args", {}).get("alphas", [1, 1])[1:])
    return "Zero-shot" if is_zero_shot else method_title(titles)


def upgrade_results(results: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """Fill in what `results.json` has gained, given the upgraded settings. The oldest runs kept all duplicates."""
    sizes, counts = results["task_sizes"], results["test_counts"]
    coverage = {"images": sum(counts), "scenes": sum(counts)}
    scored = sum(map(min, sizes, counts, strict=False))  # at most
    coverage |= {"scored_classes": scored, "classes": sum(sizes)}
    provenance = {"learnt_from": None, "content_hash": None, "duplicates": {"handling": "keep"}}
    provenance |= ({"encoding_version": 1} if "encoder" in settings["model"].get("init_args", {}) else {}) | results[
        "provenance"
    ]
    scores = ["aa", "aia", "fm"] if settings["model"]["class_path"] == VIM else ["avg", "last", "fm"]
    method = results.get("method") or _title(settings, provenance)
    return {"coverage": coverage, "headline_scores": scores} | results | {"method": method, "provenance": provenance}


def _as_frozen(checkpoint: dict[str, Any]) -> None:
    """Make a FrozenModule's checkpoint of the deep head's, and drop the idle epochs that it has counted."""
    states, head = checkpoint["callbacks"], checkpoint.get("head", {"outputs": {}, "tensors": {}})
    classes, tensors = len(checkpoint["results"]["classes"]), {}
    for name, seen in head["tensors"].items():  # an unfinished run has the rows of the classes seen alone
        tensors[f"head.{name}"] = seen.new_zeros(classes, *seen.shape[1:])
        tensors[f"head.{name}"][: len(seen)] = seen
    checkpoint["state_dict"], checkpoint["outputs"] = (
        {"text": checkpoint["state_dict"]["text"]} | tensors,
        head["outputs"],
    )
    checkpoint["head"] = {name: value for name, value in states["DeepHead"].items() if name != "outputs"}
    done, loop = len(checkpoint["results"]["accuracy_matrix"]), checkpoint["loops"]["fit_loop"]
    counted = {"ready": done, "started": done, "processed": done, "completed": max(done - 1, 0)}
    loop["epoch_progress"] = {"current": counted, "total": counted}
    loop["epoch_loop.manual_optimization.optim_step_progress"]["total"]["completed"] = checkpoint["global_step"]
    checkpoint.update(task=counted["completed"], callbacks={"TaskMetrics": states["TaskMetrics"]})
    checkpoint.update(optimizer_states=[], lr_schedulers=[])


def upgrade_checkpoint(checkpoint: dict[str, Any], no_images: Any) -> None:
    """Upgrade it in place. `no_images` stands in for the fingerprints of images that it did not record."""
    settings = checkpoint["settings"] = upgrade(checkpoint["settings"])
    checkpoint["results"] = upgrade_results(checkpoint["results"], settings)
    keys = {old.rpartition(".")[2]: new.rpartition(".")[2] for old, new in MOVED.items()}
    checkpoint["callbacks"] = {keys.get(key, key): state for key, state in checkpoint["callbacks"].items()}
    if checkpoint["format_version"] >= 4:
        return
    for key in ("learnt_images", "learnt_before", "scored_images", "repeated_images"):
        checkpoint.setdefault(key, no_images)
    for state in checkpoint["callbacks"].values() if checkpoint["format_version"] == 1 else ():
        if state.keys() >= {"means", "factors"}:
            state.setdefault("counts", [ASSUMED_IMAGES] * len(state["means"]))
    module = settings["model"]["class_path"]
    checkpoint.update(backbone={CLIP: "clip", VIM: "vim", FROZEN: "frozen"}.get(module), is_exportable=True)
    if module == CLIP:
        checkpoint["outputs"] = {"features": checkpoint["state_dict"]["text"].shape[1]}
    elif module == FROZEN:
        _as_frozen(checkpoint)


def upgrade_description(description: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a `model.json` of version 1 or 2, which knew one class of encoder and two heads."""
    if description["backbone"] != "clip":
        return description
    arguments = dict(description["encoder"])
    encoder = {"class_path": ENCODER, "sha256": arguments.pop("sha256")}
    head = {"class_path": {"deep": DEEP_HEAD, "fmm": "cl_lightning.heads.TextCosine"}[description["head"]]}
    return description | {
        "encoder": encoder | {"init_args": arguments},
        "head": head,
        "logits": len(description["classes"]),
    }
