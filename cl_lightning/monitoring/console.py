"""What a run prints: its progress, and the summaries of `fit`, `learn` and `test`."""

import sys
from typing import Any, cast

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tabulate import tabulate
from tqdm import tqdm

from cl_lightning.data import TaskDataModule
from cl_lightning.data.duplicates import Findings
from cl_lightning.monitoring.metrics import TaskMetrics
from cl_lightning.tasks import TaskCallback, TaskModule
from cl_lightning.tasks.loop import epoch_index
from cl_lightning.tasks.scores import NAMES, Coverage, seen_accuracy
from cl_lightning.utils.errors import some


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def table(results: dict[str, Any]) -> str:
    """One row a task: how the model did just after it, and how the task does at the end."""
    matrix, sizes, counts = results["accuracy_matrix"], results["task_sizes"], results["test_counts"]
    if not any(counts):
        return "Nothing was scored: there was no test image, and none could be held out."
    rows = [
        [task + 1, sum(sizes[: task + 1]), seen_accuracy(row, counts), row[task], matrix[-1][task]]
        for task, row in enumerate(matrix)
    ]
    headers = ["Task", "Classes", "All seen", "This task", "At the end"]
    summary = "   ".join(f"{name} {percent(results[key])}" for key, name in NAMES.items())
    provenance = results["provenance"]
    scored = f"Last is {Coverage(**results['coverage']).describe(results['last'], provenance['scored_on'])}"
    if exemplars := provenance["exemplars"]:
        scored += f", with {exemplars:,} exemplars kept"
    return f"{tabulate(rows, headers, floatfmt='.2f', missingval='-')}\n\n{summary}\n{scored}."


def additions(results: dict[str, Any], data: TaskDataModule) -> str:
    """Say what `learn` added to a model, and how it did."""
    classes, old = results["classes"], len(results["classes"]) - results["task_sizes"][-1]
    updated = [classes[label] for label in data.train.labels.unique().tolist() if label < old]
    named = {"New classes": classes[old:], "Known classes with more images": updated}
    lines = [f"{title} ({len(names)}): {some(names)}." for title, names in named.items() if names]
    if results["last"] is not None:
        score = Coverage(**results["coverage"]).describe(results["last"], results["provenance"]["scored_on"])
        lines.append(f"Accuracy: {score}.")
    return "\n".join(lines)


def findings(found: Findings) -> list[str]:
    """Say which images did not count, or would not have outside a benchmark."""
    copies, repeats, torn = found.copies, found.test_repeats, len(found.in_two_classes)
    lines = {
        f"Skipped {found.learnt_before:,} images that the model had learnt, or repeats.": found.learnt_before,
        f"Skipped {len(found.unreadable):,} images that cannot be read.": found.unreadable,
    }
    if found.handling == "keep":
        kept = f"copies of another image ({copies:,}), test images that repeat a training image ({repeats:,})"
        lines[f"Kept as they are: {kept}, and images in two classes ({torn:,})."] = copies or repeats or torn
    else:
        files = some((" and ".join(each) for each in found.in_two_classes), 3)
        lines |= {
            f"Left out {copies:,} copies of other images.": copies,
            f"Left out {torn:,} images that lie in two classes: {files}.": torn,
            f"Left {repeats:,} test images out of the score, since they repeat training images.": repeats,
            f"{found.near_identical:,} images are near-identical to another, and stayed on its side of each split. "
            "If such images are independent in your data, pass --data.duplicates identical.": found.near_identical,
        }
    return [line for line, applies in lines.items() if applies]


def caveats(results: dict[str, Any], data: TaskDataModule) -> list[str]:
    """Say where the scored images came from, and which classes had none."""
    provenance, lines, scored = results["provenance"], [], set(data.scored.labels.tolist())
    if scored and provenance["scored_on"] == "held-out":
        lines.append(f"The data has no test split, so {data.test_share:.0%} of each class was held out for scoring.")
        if provenance.get("learnt_scored_images"):
            lines[0] += " The saved model has since learnt from those images too."
        else:
            lines[0] += " To learn from those too, pass --data.test_share null."
    lines += findings(data.splits.findings)
    if provenance.get("inner_tokens") == []:
        lines.append("The deep head ran on the final features alone. With inner tokens it is more accurate.")
    if unscored := [name for label, name in enumerate(results["classes"]) if label not in scored]:
        lines.append(f"Not scored, for want of images ({len(unscored)}): {some(unscored)}.")
    if unscored and data.known:
        lines.append("So forgetting is not measured. `cl-lightning test RUN --data.root FOLDER` scores other images.")
    return lines


def comparison(metrics: TaskMetrics, reported: dict[str, Any], data: TaskDataModule) -> str:
    """Set a new scoring of the final model beside the one that its run reported."""
    columns = (reported["task_sizes"], metrics.counts, metrics.matrix[-1], reported["accuracy_matrix"][-1])
    rows = [[task, *values] for task, values in enumerate(zip(*columns, strict=True), start=1)]
    grid = tabulate(rows, ["Task", "Classes", "Images", "Now", "Reported"], floatfmt=".2f", missingval="-")
    now = metrics.summary()
    score = data.coverage(len(reported["classes"])).describe(now["last"] or 0, data.scored_on)
    whose = (
        f"They are {'the' if data.is_own_data else 'not the'} run's own; it reported Last {percent(reported['last'])}"
    )
    return f"{grid}\n\nLast {percent(now['last'])}   AA {percent(now['aa'])}\nLast is {score}. {whose}."


class TaskProgress(TaskCallback[TaskModule], ProgressBar):
    """One bar over all epochs of the run, with the time left, and a line for each finished task."""

    def __init__(self, metrics: TaskMetrics) -> None:
        super().__init__()
        self.metrics, self._is_enabled = metrics, True
        self._bar = tqdm(disable=True)

    def disable(self) -> None:
        self._is_enabled = False

    def enable(self) -> None:
        self._is_enabled = True

    def on_build(self, module: TaskModule) -> None:
        """Say what was found, after the checks and before the long work."""
        if self._is_enabled:
            data = module.datamodule
            classes = [data.scenario.classes[label] for label in data.train.labels.unique().tolist()]
            images = f"{len(data.train):,} training and {len(data.scored):,} scored"
            print(f"{images} images of {len(classes)} classes: {some(classes)}", file=sys.stderr)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._module = cast(TaskModule, pl_module)
        self._bar = tqdm(
            total=self._module.schedule.total,
            initial=epoch_index(trainer),
            bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}",
            mininterval=0.5,
            leave=False,
            disable=not self._is_enabled,
        )

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = self._module
        epochs = module.schedule.epochs(module.task)
        task = f"Task {module.task + 1}/{len(module.scenario)}"
        self._bar.set_description_str(f"{task}, epoch {module.epoch}/{len(epochs)}" if module.losses else task, False)
        if module.losses:
            self._bar.set_postfix_str(f"loss {module.losses['total'].item():.3f}", refresh=False)
        self._bar.update()
        if self._is_enabled and module.epoch == len(epochs):
            accuracy, data = self.metrics.summary()["last"], module.datamodule
            coverage = data.coverage(module.new_labels.stop)
            score = "not scored" if accuracy is None else coverage.describe(accuracy, data.scored_on)
            tqdm.write(f"{task}: {score}", file=sys.stderr)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._bar.close()
