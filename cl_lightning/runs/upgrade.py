"""Brings what earlier releases stored up to date. Every reader of a run calls it, and nothing else knows the past.

It imports nothing slow. When a class moves, or gains an argument, add it to the tables here: a test enforces this.
"""

from typing import Any

Settings = dict[str, Any]

# Old class paths, and today's. The last part is also the key of a callback's state in a checkpoint.
MOVED: dict[str, str] = {}
# Arguments that stored settings may lack, by class path or as `data`, with the value that does what was done then.
ADDED: dict[str, Settings] = {
    "data": {"workers": None, "selection_share": None, "duplicates": None, "framing": None, "skip_unreadable": False},
    "cl_lightning.vim.VimModule": {"scan": None},
}
ASSUMED_IMAGES = 100  # behind each Gaussian of a version 1 checkpoint, which did not count them


def _with_classes_upgraded(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    settings = {key: _with_classes_upgraded(value) for key, value in settings.items()}
    if "class_path" in settings:
        settings["class_path"] = MOVED.get(settings["class_path"], settings["class_path"])
        if added := ADDED.get(settings["class_path"]):
            settings["init_args"] = added | settings.get("init_args", {})
    return settings


def upgrade(settings: Settings) -> Settings:
    """Return a stored run's resolved settings as this release would have resolved them."""
    return _with_classes_upgraded(settings | {"data": ADDED["data"] | settings["data"]})


def upgrade_results(results: dict[str, Any]) -> dict[str, Any]:
    """Fill in what `results.json` has gained. The oldest runs kept every duplicate."""
    sizes, counts = results["task_sizes"], results["test_counts"]
    coverage = {"images": sum(counts), "scenes": sum(counts)}
    coverage |= {"scored_classes": sum(map(min, sizes, counts)), "classes": sum(sizes)}  # the former at most
    provenance = {"learnt_from": None, "content_hash": None, "duplicates": {"handling": "keep"}}
    return {"coverage": coverage} | results | {"provenance": provenance | results["provenance"]}


def upgrade_checkpoint(checkpoint: dict[str, Any], no_images: Any) -> None:
    """Upgrade it in place. `no_images` stands in for the fingerprints of images that it did not record."""
    for key in ("learnt_images", "learnt_before", "scored_images", "repeated_images"):
        checkpoint.setdefault(key, no_images)
    keys = {old.rpartition(".")[2]: new.rpartition(".")[2] for old, new in MOVED.items()}
    checkpoint["callbacks"] = {keys.get(key, key): state for key, state in checkpoint["callbacks"].items()}
    for state in checkpoint["callbacks"].values() if checkpoint["format_version"] == 1 else ():
        if state.keys() >= {"means", "factors"}:
            state.setdefault("counts", [ASSUMED_IMAGES] * len(state["means"]))
    checkpoint["settings"], checkpoint["results"] = (
        upgrade(checkpoint["settings"]),
        upgrade_results(checkpoint["results"]),
    )
