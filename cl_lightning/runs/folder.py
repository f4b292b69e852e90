"""The run folder: `config.yaml`, `last.ckpt` and `results.json`, beside TensorBoard's events."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from cl_lightning.data.framing import framing_of
from cl_lightning.monitoring.metrics import TaskMetrics
from cl_lightning.runs import provenance
from cl_lightning.runs.checkpoint import read_checkpoint, write_checkpoint
from cl_lightning.runs.config import Settings, flatten
from cl_lightning.runs.config_errors import defaults
from cl_lightning.runs.formats import CHECKPOINT, CONFIG, CONFIG_HEADER, RESULTS, Results, is_export
from cl_lightning.runs.identity import differences, essence, portable
from cl_lightning.runs.provenance import OTHER_IMAGES, WeightCheck, change_since
from cl_lightning.tasks import TaskCallback, TaskModule, loop
from cl_lightning.tasks.distributed import Ranks
from cl_lightning.tasks.previous_run import PreviousRun
from cl_lightning.utils.errors import InputError, blame, some
from cl_lightning.utils.files import claiming, read_text, replacing
from cl_lightning.utils.time_budget import TimeBudget

WORK_PER_SAVE = 50


class CheckpointIO(TorchCheckpointIO):
    """Has Lightning read and write checkpoints as `runs/checkpoint.py` does."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with blame(f"cannot write {path}", OSError):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_checkpoint(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))


def prepare_checkpoints(trainer: Trainer, folder: Path) -> None:
    """Have a `ModelCheckpoint` write below the run folder by default, whatever the logger."""
    for each in (each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)):
        each.dirpath = each.dirpath or str(folder.absolute() / "checkpoints")
        if Path(each.dirpath).resolve() == folder.resolve():
            raise InputError(f"ModelCheckpoint could overwrite the run's own in {folder}. Give it another dirpath.")
        if each.save_weights_only:
            raise InputError("ModelCheckpoint's save_weights_only would leave out the settings, which `load` needs.")


class RunFolder(TaskCallback[TaskModule]):
    """Checks that the folder holds no other run, and saves this one in it. Only rank 0 writes."""

    def __init__(self, path: Path, settings: Settings, metrics: TaskMetrics, started: float) -> None:
        self.path, self.settings, self.metrics = path, settings, metrics
        self.results: Results = {}  # as of the last checkpoint
        self._started, self._budget = started, TimeBudget(started, WORK_PER_SAVE)
        self.step = 0  # of the checkpoint that the run resumes from
        self._images: dict[str, torch.Tensor] = {}  # their fingerprints

    @contextmanager
    def claimed(self, ranks: Ranks, follow: Callable[[PreviousRun], None]) -> Iterator[Path | None]:
        """Lock the folder, and yield the checkpoint to resume from, if there is one. Refuse one with other settings."""
        with ExitStack() as stack:
            with ranks.together():
                self._refuse_foreign()
                if ranks.rank == 0:
                    stack.enter_context(claiming(self.path, "--run_dir"))
            with ranks.together():
                if (self.path / CHECKPOINT).exists():
                    follow(self._resume())
                ranks.demand_same(f"{self.path / CHECKPOINT}. Copy rank 0's to the others", self.step)
            yield self.path / CHECKPOINT if self.results else None

    def _refuse_foreign(self) -> None:
        if (self.path / CHECKPOINT).exists():
            return
        if is_export(self.path):
            raise InputError(f"{self.path} holds an exported model. Pass another --run_dir.")
        if (self.path / RESULTS).exists():
            raise InputError(f"{self.path} holds results but no {CHECKPOINT}. Pass another --run_dir.")
        if (self.path / CONFIG).exists() and CONFIG_HEADER not in read_text(self.path / CONFIG):
            raise InputError(f"A run would overwrite {self.path / CONFIG}. Pass another --run_dir.")

    def _changed_settings(self, checkpoint: dict[str, Any]) -> list[str]:
        """A user's own class may have gained an argument since. Two settings follow the run where they are null."""
        stored, source = flatten(checkpoint["settings"]), checkpoint["results"]["provenance"]
        implied = {key: x for key, x in defaults(self.settings).items() if key not in stored}
        implied |= {"data.framing": framing_of(source["weights"]), "data.duplicates": source["duplicates"]["handling"]}
        return differences(implied | essence(checkpoint["settings"]), implied | essence(self.settings))

    def _resume(self) -> PreviousRun:
        checkpoint = read_checkpoint(self.path / CHECKPOINT, mmap=True)
        if keys := self._changed_settings(checkpoint):
            raise InputError(
                f"{self.path} holds a run with other settings of {some(keys, 10)}. Pass another --run_dir, "
                "or delete that folder."
            )
        self.results, self.step = checkpoint["results"], checkpoint["global_step"]
        self._images = {key: checkpoint[key].clone() for key in ("learnt_images", "scored_images")}
        self._started -= self.results["provenance"]["seconds"]
        self._weight_check = WeightCheck(previous := PreviousRun("resume", self.path / CHECKPOINT, checkpoint))
        return previous

    def on_build(self, module: TaskModule) -> None:
        self._module = module
        began_from = module.describe().get("sha256"), module.parent and module.parent.sha256
        module.ranks.demand_same("weights to start from", began_from)
        if self.results:
            self._weight_check.on_build(module)
        module.ranks.demand_same("images and tasks", (module.datamodule.describe()["split_hash"], module.scenario))
        if self.results:
            self._refuse(change_since(self.results, module))
        learnt = module.datamodule.learnt_images(module.learns_scored)
        images = {"learnt_images": learnt, "scored_images": module.datamodule.scored_images()}
        if any(len(old) and not old.equal(images[key]) for key, old in self._images.items()):
            self._refuse(OTHER_IMAGES)
        self._images, self._contents = images, provenance.content_hash(module, images.values())

    def _refuse(self, reason: str | None) -> None:
        if reason:
            raise InputError(f"{self.path} holds a run that {reason}. Pass another --run_dir.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._write(CONFIG, CONFIG_HEADER + yaml.safe_dump(self.settings, sort_keys=False, allow_unicode=True))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module, tasks_done = self._module, len(self.metrics.matrix)
        is_due = self._budget.is_due(module.new_labels.stop, is_task_end=tasks_done > module.task)
        if module.ranks.all_gather_object(is_due)[0] or tasks_done == len(module.scenario):
            with self._budget.timing(module.new_labels.stop), module.ranks.together():
                trainer.strategy.save_checkpoint(loop.checkpoint_of(trainer), self.path / CHECKPOINT)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(self._images, settings=portable(self.settings))
        checkpoint["learnt_before"] = self._module.datamodule.learnt_before
        checkpoint["repeated_images"] = self._module.datamodule.repeated_images()
        checkpoint["results"] = self.results = provenance.collect(
            self._module, self.metrics, self.settings, self._contents, time.monotonic() - self._started
        )

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._write(RESULTS, json.dumps(self.results, indent=1))

    def _write(self, name: str, text: str) -> None:
        with self._module.ranks.together():
            if self._module.ranks.rank == 0:
                with blame(f"cannot write {self.path / name}", OSError), replacing(self.path / name) as partial:
                    partial.write_text(text, encoding="utf-8")
