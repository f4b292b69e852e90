"""What `fit`, `learn`, `test` and `encode` do."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch.loggers.logger import DummyLogger

from cl_lightning.data.classes import readable_names
from cl_lightning.data.datamodule import OWN_DATA
from cl_lightning.data.sources.features import refuse_overwriting, write_features
from cl_lightning.data.sources.source import Source
from cl_lightning.data.splits import split_hash
from cl_lightning.frozen import EncoderModule
from cl_lightning.monitoring import console
from cl_lightning.monitoring.console import TaskProgress
from cl_lightning.monitoring.dashboard import Dashboard
from cl_lightning.monitoring.events import EventLogger
from cl_lightning.monitoring.metrics import TaskMetrics
from cl_lightning.runs import config, formats
from cl_lightning.runs.checkpoint import read_finished
from cl_lightning.runs.config_errors import check_stored
from cl_lightning.runs.experiment import Experiment
from cl_lightning.runs.export_check import ExportCheck
from cl_lightning.runs.folder import RunFolder, prepare_checkpoints
from cl_lightning.runs.identity import LEARNING, that_matter
from cl_lightning.runs.launch import launched, own_random_state
from cl_lightning.runs.provenance import WeightCheck
from cl_lightning.tasks import TaskCallback
from cl_lightning.tasks.previous_run import PreviousRun
from cl_lightning.utils.errors import InputError
from cl_lightning.utils.files import claiming


class Outcome(NamedTuple):
    path: Path
    results: formats.Results
    device: torch.device
    is_shown: bool  # whether this rank is the one to print it


def _stored_settings(checkpoint: dict[str, Any], of_trainer: Sequence[str]) -> config.Settings:
    """Return a run's settings for a new experiment. Its hardware, loggers and callbacks have no say there."""
    stored = checkpoint["settings"]
    settings = {key: stored[key] for key in ("seed_everything", "model", "data", "mechanisms") if key in stored}
    mechanisms = settings.get("mechanisms", {})
    check_stored([settings["model"], settings["data"], dict.fromkeys(mechanisms), *mechanisms.values()], is_class=True)
    return settings | {"trainer": {key: stored["trainer"][key] for key in of_trainer}}


def _train(experiment: Experiment, path: Path, started: float, *checks: TaskCallback) -> Outcome:
    """Run or resume in the folder `path`."""
    metrics, chosen = TaskMetrics(), experiment.config_init.trainer
    folder = RunFolder(path, experiment.resolved, metrics, started)
    # A logger writes as soon as the Trainer has it, so the run's own waits until the input and the folder are checked.
    is_own_logger = chosen.logger in (None, True)
    board = Dashboard(
        metrics, that_matter(experiment.resolved), (lambda: EventLogger(path, folder.step)) if is_own_logger else None
    )
    progress = [] if chosen.enable_progress_bar is False else [TaskProgress(metrics)]
    trainer = experiment.make_trainer(
        [*checks, metrics, ExportCheck(), board, folder, *progress],
        logger=DummyLogger() if is_own_logger else chosen.logger,
        default_root_dir=chosen.default_root_dir or path,  # under SLURM, Lightning resumes any hpc_*.ckpt in it
    )
    prepare_checkpoints(trainer, path)
    with launched(trainer, experiment.resolved) as ranks, folder.claimed(ranks, experiment.follow) as checkpoint:
        trainer.fit(experiment.model, datamodule=experiment.datamodule, ckpt_path=checkpoint)
    return Outcome(path, folder.results, ranks.device, trainer.is_global_zero)


@own_random_state()
def fit(settings: config.Settings, name: str, flags: Sequence[str], weights: Sequence[Path] = ()) -> Outcome:
    started = time.monotonic()
    experiment = Experiment("fit", settings, flags, weights)
    data = experiment.datamodule
    if data.root and name.partition("+")[0] == "folder":  # which says nothing of the data by itself
        name += f"_{data.root.name}"
    path = Path(experiment.config.run_dir or f"runs/{name}_seed{experiment.config.seed_everything}").expanduser()
    outcome = _train(experiment, path, started)
    if outcome.is_shown:
        print("", console.table(outcome.results), *console.caveats(outcome.results, data), f"Saved in {path}", sep="\n")
    return outcome


@own_random_state()
def learn(
    run: Path, images: Path | Source, run_dir: Path | None, flags: Sequence[str], weights: Sequence[Path] = ()
) -> Path:
    started = time.monotonic()
    source, checkpoint = read_finished(run)
    tasks = len(checkpoint["results"]["task_sizes"]) + 1
    if isinstance(images, Path):
        root, in_memory, what = str(images), None, images.expanduser().resolve().name
    else:
        root, in_memory = None, replace(images, classes=readable_names(images.classes))
        what = split_hash(images.classes, images.train)[:8]
    name = f"{source.resolve().parent.name.partition('+task')[0]}+task{tasks}_{what}"
    path = (run_dir or Path("runs", name)).expanduser()
    if path.resolve() == source.parent.resolve():
        raise InputError(f"{run} stays as it is. Pass another --run_dir for the new model.")
    settings = _stored_settings(checkpoint, of_trainer=LEARNING)
    settings["data"] |= dict.fromkeys((*OWN_DATA, "split_file", "class_order", "benchmark")) | {"root": root}
    experiment = Experiment("learn", settings, flags, weights)
    experiment.follow(previous := PreviousRun("learn", source, checkpoint))
    data = experiment.datamodule
    data.source = in_memory
    _, results, _, is_shown = _train(experiment, path, started, WeightCheck(previous))
    if is_shown:
        print("", console.additions(results, data), *console.caveats(results, data), f"Saved in {path}", sep="\n")
    return path


def test(run: Path, flags: Sequence[str], weights: Sequence[Path] = ()) -> TaskMetrics:  # noqa: PT028
    path, checkpoint = read_finished(run)
    settings, reported = _stored_settings(checkpoint, of_trainer=["precision"]), checkpoint["results"]
    experiment = Experiment("test", settings, flags, weights)
    experiment.follow(previous := PreviousRun("test", path, checkpoint, experiment.flagged_data()))
    data = experiment.datamodule
    metrics = TaskMetrics()
    callbacks = [metrics, WeightCheck(previous)]
    trainer = experiment.make_trainer(callbacks, logger=False, enable_progress_bar=False)
    with launched(trainer, experiment.resolved) as ranks:
        ranks.demand_same(f"{path}", reported)
        trainer.test(experiment.model, datamodule=data, ckpt_path=path, verbose=False)
    if trainer.is_global_zero:
        print(console.comparison(metrics, reported, data), *console.findings(data.splits.findings), sep="\n")
        if data.is_own_data and reported["provenance"].get("learnt_scored_images"):
            print("The model has learnt from these images since, which flatters it. Pass others as --data.root.")
    return metrics


def encode(settings: config.Settings, out: Path, flags: Sequence[str], weights: Sequence[Path] = ()) -> None:
    experiment = Experiment("encode", settings, flags, weights)
    module = experiment.model
    if not isinstance(module, EncoderModule):
        raise InputError(f"Only a frozen encoder's features can be stored, and {type(module).__name__} has none.")
    trainer = experiment.make_trainer([], logger=False)
    with launched(trainer, experiment.resolved) as ranks, ExitStack() as stack, ranks.together():
        if ranks.rank == 0:
            stack.enter_context(claiming(out, "--out"))
        refuse_overwriting(out)
        source, _, _, found = (data := experiment.datamodule).read(ranks)
        if source.origin:
            raise InputError(f"{source.origin.folder} holds features, not images.")
        if not source.train or not source.test:
            raise InputError(f"{data.root} needs both training images and images to score on.")
        module.encoder.framing = data.framing
        origin = module.encoder.origin(module.prompts(source.classes) if module.encoder.has_text else [])
        outputs = list(dict.fromkeys(["features", *module.outputs(layers := module.encoder.layers(ranks.device))]))
        if all(name.endswith("features") for name in outputs):  # so that no head looks for inner tokens there
            layers = [each._replace(depth=0) for each in layers]
        both = source.train + source.test
        table, widths = module.encoder.table(both.items, both.keys, outputs, ranks, data.screens_images)
        if ranks.rank == 0:
            splits = [source.train, source.test]
            write_features(out, source.classes, splits, table, replace(origin, widths=widths, layers=layers))
            print(f"Wrote the features of {len(splits[0]):,} training and {len(splits[1]):,} test images to {out}")
            for line in console.findings(found):
                print(line)
