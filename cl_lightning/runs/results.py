"""The two files of a run that can be read without PyTorch."""

from typing import Any

from cl_lightning.tasks import Scenario

RESULTS, FORMAT_VERSION = "results.json", 1
CONFIG, CONFIG_HEADER = "config.yaml", "# The resolved settings of this run.\n"
Results = dict[str, Any]


def scenario(results: Results) -> Scenario:
    return Scenario(tuple(results["classes"]), tuple(results["task_sizes"]))
