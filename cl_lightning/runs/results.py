"""The contents of `results.json`, which can be read without PyTorch."""

from typing import Any

from cl_lightning.tasks import Scenario
from cl_lightning.tasks.scores import Coverage

FORMAT_VERSION = 1
Results = dict[str, Any]


def coverage(results: Results) -> Coverage:
    """Older results did not record it. They have at most the classes of the tasks that were scored."""
    if "coverage" in results:
        return Coverage(**results["coverage"])
    sizes, counts = results["task_sizes"], results["test_counts"]
    return Coverage(sum(counts), sum(counts), sum(map(min, sizes, counts)), sum(sizes))


def scenario(results: Results) -> Scenario:
    return Scenario(tuple(results["classes"]), tuple(results["task_sizes"]))
