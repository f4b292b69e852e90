"""Whether a stored run had the weights and the data that a module has now."""

from cl_lightning.data.sources.source import canonical
from cl_lightning.runs.formats import Results
from cl_lightning.runs.identity import weight_differences
from cl_lightning.runs.provenance import sources
from cl_lightning.tasks import TaskCallback, TaskModule
from cl_lightning.tasks.previous_run import PreviousRun
from cl_lightning.utils.errors import InputError, some

OTHER_IMAGES = "began on other data, or its images have changed (data.root, data.split_file)"


class WeightCheck(TaskCallback[TaskModule]):
    """Refuses pretrained weights other than a stored run's, before any image is encoded."""

    def __init__(self, previous: PreviousRun) -> None:
        self.path, self.weights = previous.path.parent, previous.provenance["weights"]

    def on_build(self, module: TaskModule) -> None:
        if odd := weight_differences(self.weights, module.describe()):
            raise InputError(f"{self.path} was trained on weights with another {some(odd)}.")


def change_since(stored: Results, module: TaskModule) -> str | None:
    """Say what is no longer as it was when a run began, apart from the settings, the weights and the images' bytes."""
    then, now = stored["provenance"], sources(module)
    if then["learnt_from"] != now["learnt_from"]:
        return "began from another model"
    classes = [*map(canonical, stored["classes"])], [*map(canonical, module.scenario.classes)]
    if classes[0] != classes[1] or tuple(stored["task_sizes"]) != module.scenario.task_sizes:
        return "began with other classes, or another order of them (data.root, data.class_order)"
    return OTHER_IMAGES if then["split_hash"] != now["split_hash"] else None
