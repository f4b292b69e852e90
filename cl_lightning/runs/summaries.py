"""What `fit`, `learn` and `test` print as they end."""

from tabulate import tabulate

from cl_lightning.callbacks.task_metrics import TaskMetrics
from cl_lightning.data import TaskDataModule
from cl_lightning.errors import some
from cl_lightning.runs.results import Results
from cl_lightning.tasks.scores import NAMES, seen_accuracy


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def table(results: Results) -> str:
    """One row a task: how the model did just after it, and how the task does at the end."""
    matrix, sizes, counts = results["accuracy_matrix"], results["task_sizes"], results["test_counts"]
    if not any(counts):
        return "Nothing was scored: there is no test split, and no image was held out."
    rows = [
        [task + 1, sum(sizes[: task + 1]), seen_accuracy(row, counts), row[task], matrix[-1][task]]
        for task, row in enumerate(matrix)
    ]
    headers = ["Task", "Classes", "All seen", "This task", "At the end"]
    summary = "   ".join(f"{name} {percent(results[key])}" for key, name in NAMES.items())
    scored = f"accuracy in percent, on {sum(counts):,} {results['provenance']['scored_on']} images"
    if exemplars := results["provenance"]["exemplars"]:
        scored += f", with {exemplars:,} exemplars kept"
    return f"{tabulate(rows, headers, floatfmt='.2f', missingval='-')}\n\n{summary}   ({scored})"


def additions(results: Results, data: TaskDataModule) -> str:
    """Say what `learn` added to a model, and how it did."""
    classes, old = results["classes"], len(results["classes"]) - results["task_sizes"][-1]
    updated = [classes[label] for label in data.train.labels.unique().tolist() if label < old]
    named = {"New classes": classes[old:], "Known classes with more images": updated}
    lines = [f"{title} ({len(names)}): {some(names)}." for title, names in named.items() if names]
    if count := sum(results["test_counts"]):
        images = f"{count:,} {results['provenance']['scored_on']} images"
        lines.append(f"Accuracy among all {len(classes)} classes: {percent(results['last'])} %, on {images}.")
    return "\n".join(lines)


def caveats(results: Results, data: TaskDataModule) -> list[str]:
    """Say where the scored images came from, and which classes had none."""
    provenance, lines, scored = results["provenance"], [], set(data.scored.labels.tolist())
    if scored and provenance["scored_on"] == "held-out":
        lines.append(f"The data has no test split, so {data.test_share:.0%} of each class was held out for scoring.")
        if provenance.get("learnt_scored_images"):
            lines[0] += " The saved model has since learnt from those images too."
        else:
            lines[0] += " To learn from those too, pass --data.test_share null."
    if data.passed_over:
        lines.append(f"Passed over {data.passed_over:,} images that the model had learnt already.")
    if unscored := [name for label, name in enumerate(results["classes"]) if label not in scored]:
        lines.append(f"Not scored, for want of images ({len(unscored)}): {some(unscored)}.")
    if unscored and data.known:
        lines.append("So forgetting is not measured. `cl-lightning test RUN --data.root FOLDER` scores other images.")
    return lines


def comparison(metrics: TaskMetrics, reported: Results, scored_on: str, is_own_data: bool) -> str:
    """Set a new scoring of the final model beside the one that its run reported."""
    columns = (reported["task_sizes"], metrics.counts, metrics.matrix[-1], reported["accuracy_matrix"][-1])
    rows = [[task, *values] for task, values in enumerate(zip(*columns, strict=True), start=1)]
    grid = tabulate(rows, ["Task", "Classes", "Images", "Now", "Reported"], floatfmt=".2f", missingval="-")
    now = metrics.summary()
    last, aa = percent(now["last"]), percent(now["aa"])
    images = f"{sum(metrics.counts):,} {scored_on} images, {'the' if is_own_data else 'not the'} run's own"
    return f"{grid}\n\nLast {last}   AA {aa}   (on {images}; it reported Last {percent(reported['last'])})"
