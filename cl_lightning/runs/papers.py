"""The papers' figures, and the protocols that they hold for."""

import json
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from cl_lightning.runs import config
from cl_lightning.runs.config import Settings
from cl_lightning.runs.formats import Results
from cl_lightning.runs.identity import FREE, that_matter, weight_differences

TASKS = ("data.base_classes", "data.increment")  # which choose among the figures


class Figures(NamedTuple):
    scores: dict[str, float]
    source: str  # a sentence that says where they are from, and how far they can be compared
    differences: dict[str, dict[str, Any]]  # by flag, the value in the `run` and in the `paper`


@cache
def _papers() -> list[dict[str, Any]]:
    return json.loads(files(__package__).joinpath("papers.json").read_text(encoding="utf-8"))


def _follows(flags: Settings, results: Results, paper: dict[str, Any], data: dict[str, Any]) -> bool:
    provenance, whole = results["provenance"], {"data.images_per_class": [None], "data.validation_share": [None]}
    least, most = data["images"]
    return (
        all(flags.get(key) in allowed for key, allowed in (whole | paper["settings"]).items())
        and (provenance["scored_on"] == "test" or flags.get("data.test_share") == 0.2)
        and least <= sum(results["test_counts"]) <= most
        and not provenance.get("learnt_from")
        and not weight_differences({"model": ""} | provenance["weights"], paper["weights"])
    )


@cache
def _configured(*names: str) -> Settings:
    return config.flatten(config.load([str(config.BUNDLED / name) for name in names]))


def _differences(flags: Settings, stated: Settings) -> dict[str, dict[str, Any]]:
    """A mechanism that the run lacks is no difference: it makes another method, with a figure of its own."""
    switches = {key.removesuffix(".class_path"): "on" for key in flags if key.endswith(".class_path")}
    own = {key: value for key, value in (flags | switches).items() if key not in (*FREE, *TASKS)}
    found = {key: {"run": own[key], "paper": value} for key, value in stated.items() if own.get(key, value) != value}
    return found | {key: {"run": "on", "paper": "off"} for key in found.keys() & switches.keys()}


def figures_for(settings: Settings, results: Results) -> Figures | None:
    """Return what a paper reports for this method, if it had the same weights, data, class order and tasks.

    The paper's settings are those of its bundled configs, and where those leave one at its default, its `constants`.
    """
    flags, method, (first, *later) = that_matter(settings), results["method"], results["task_sizes"]
    tasks = f"{first}+{later[0]}" if len(set(later)) == 1 else ""
    for paper in _papers():
        data = paper["benchmarks"].get(results["provenance"]["benchmark"])
        if data and _follows(flags, results, paper, data) and (found := data["tasks"].get(tasks, {}).get(method)):
            stated = paper["constants"] | _configured(data["config"], *paper["overlays"].get(method.split()[0], ()))
            scores, source = dict(zip(paper["scores"], found, strict=False)), f"{paper['source']} {data['note']}"
            return Figures(scores, source.strip(), _differences(flags, stated))
    return None
