"""The contents of `results.json`, which can be read without PyTorch."""

from typing import Any

from cl_lightning.tasks import Scenario
from cl_lightning.tasks.scores import Coverage

FORMAT_VERSION = 1
Results = dict[str, Any]


def coverage(results: Results) -> Coverage:
    return Coverage(**results["coverage"])


def scenario(results: Results) -> Scenario:
    return Scenario(tuple(results["classes"]), tuple(results["task_sizes"]))
