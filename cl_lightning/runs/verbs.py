"""What `fit`, `test` and `encode` do."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from cl_lightning.callbacks.task_metrics import TaskMetrics
from cl_lightning.clip import ClipModule
from cl_lightning.clip.tower import FEATURES
from cl_lightning.data import TaskDataModule
from cl_lightning.data.features import feature_files, write_features
from cl_lightning.errors import InputError, blame
from cl_lightning.runs import config, results
from cl_lightning.runs.checkpoint import CheckpointIO, read_checkpoint
from cl_lightning.runs.experiment import Experiment
from cl_lightning.runs.folder import CHECKPOINT, RunFolder, SameModel
from cl_lightning.runs.progress import TaskProgress
from cl_lightning.runs.scalars import EventLogger, Scalars


def _plugins(experiment: Experiment) -> list[Any]:
    given = experiment.config_init.trainer.plugins or []
    return [CheckpointIO(), *(given if isinstance(given, list) else [given])]


def fit(settings: config.Settings, name: str, flags: Sequence[str]) -> results.Results:
    started = time.monotonic()
    experiment = Experiment("fit", settings, flags)
    path = Path(experiment.config.run_dir or f"runs/{name}_seed{experiment.config.seed_everything}").expanduser()
    metrics = TaskMetrics()
    folder = RunFolder(path, experiment.resolved, metrics, started)
    checkpoint, step = folder.resume_point()
    chosen = experiment.config.trainer
    # A logger writes as soon as the Trainer has it, so the run's own waits until the input and the folder are checked.
    own_logger = EventLogger(path, step) if chosen.logger in (None, True) else None
    progress = [] if chosen.enable_progress_bar is False else [TaskProgress(metrics)]
    trainer = experiment.make_trainer(
        [metrics, Scalars(metrics, own_logger), folder, *progress],
        plugins=_plugins(experiment),
        logger=False if own_logger else experiment.config_init.trainer.logger,
    )
    try:
        trainer.fit(experiment.model, datamodule=experiment.datamodule, ckpt_path=checkpoint)
    finally:
        folder.release()
    if trainer.is_global_zero:
        print(f"\n{results.table(folder.results)}\nSaved in {path}")
    return folder.results


def _has_split(data: TaskDataModule, split_hash: str) -> bool:
    with suppress(InputError):  # a fault that is not down to the run's own split comes again
        data.setup("test")
        return data.describe()["split_hash"] == split_hash
    return False


def test(run: Path, flags: Sequence[str]) -> TaskMetrics:
    path = run if run.is_file() else run / CHECKPOINT
    if not path.is_file():
        raise InputError(f"{run} is not a run folder: it has no {CHECKPOINT}.")
    checkpoint = read_checkpoint(path)
    settings, reported = checkpoint["settings"], checkpoint["results"]
    if len(reported["accuracy_matrix"]) < len(reported["task_sizes"]):
        raise InputError(f"{run} has not finished. Run its `fit` command again to go on.")
    settings["trainer"] = {"precision": settings["trainer"]["precision"]}  # its hardware and loggers have no say here
    experiment = Experiment("test", settings, flags)
    if not (is_own := _has_split(experiment.datamodule, reported["provenance"]["split_hash"])):
        # The held-out shares and the cap were for the run's own data.
        settings["data"] |= {"validation_share": None, "selection_share": None, "images_per_class": None}
        experiment = Experiment("test", settings, flags)
    metrics = TaskMetrics()
    callbacks = [metrics, SameModel(run, reported)]
    trainer = experiment.make_trainer(callbacks, plugins=_plugins(experiment), logger=False, enable_progress_bar=False)
    trainer.test(experiment.model, datamodule=experiment.datamodule, ckpt_path=path, verbose=False)
    if trainer.is_global_zero:
        print(results.comparison(metrics, reported, experiment.datamodule.describe()["scored_on"], is_own))
    return metrics


def encode(settings: config.Settings, out: Path, flags: Sequence[str]) -> None:
    experiment = Experiment("encode", settings, flags)
    module = experiment.model
    if not isinstance(module, ClipModule):
        raise InputError(f"Only a frozen encoder's features can be stored, and {type(module).__name__} has none.")
    if all(path.exists() for path in feature_files(out)):
        raise InputError(f"{out} holds features already. Pass another --out.")
    source = experiment.datamodule.read()
    if source.origin:
        raise InputError(f"{source.origin.folder} holds features, not images.")
    if not source.train or not source.test:
        raise InputError(f"{experiment.datamodule.root} needs both training images and images to score on.")
    with blame(f"cannot write to {out}", OSError):
        out.mkdir(parents=True, exist_ok=True)
    device = experiment.make_trainer([], logger=False).strategy.root_device
    origin = module.encoder.origin(module.prompts(source.classes))
    splits = [
        replace(samples, items=module.encoder.encode_images(cast(Any, samples.items), device)[FEATURES])
        for samples in (source.train, source.test)
    ]
    with blame(f"cannot write to {out}", OSError):
        write_features(out, source.classes, splits, origin)
    print(f"Wrote the features of {len(source.train):,} training and {len(source.test):,} test images to {out}")
