"""The papers' figures, and the protocols that they hold for."""

import json
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from cl_lightning.report.finding import Run
from cl_lightning.runs.identity import weight_differences


class Figures(NamedTuple):
    scores: dict[str, float]
    source: str  # a sentence that says where they are from, and how far they can be compared


@cache
def _papers() -> list[dict[str, Any]]:
    return json.loads(files(__package__).joinpath("papers.json").read_text(encoding="utf-8"))


def _follows(run: Run, paper: dict[str, Any], data: dict[str, Any]) -> bool:
    protocol, whole = run.protocol, {"data.images_per_class": [None], "data.validation_share": [None]}
    least, most = data["images"]
    return (
        all(run.flags.get(key) in allowed for key, allowed in (whole | paper["settings"]).items())
        and (protocol.scored_on == "test" or run.flags.get("data.test_share") == 0.2)
        and least <= protocol.images <= most
        and not protocol.learnt_from
        and not weight_differences(protocol.weights, paper["weights"])
    )


def figures_for(run: Run, method: str) -> Figures | None:
    """Return what a paper reports for this method, if it had the same weights, data, class order and tasks."""
    first, *later = run.protocol.task_sizes
    tasks = f"{first}+{later[0]}" if len(set(later)) == 1 else ""
    for paper in _papers():
        data = paper["benchmarks"].get(run.protocol.benchmark)
        if data and _follows(run, paper, data) and (found := data["tasks"].get(tasks, {}).get(method)):
            return Figures(dict(zip(paper["scores"], found, strict=False)), f"{paper['source']} {data['note']}".strip())
    return None
