"""The run folder: `config.yaml`, `last.ckpt` and `results.json`, beside TensorBoard's events."""

import json
import time
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from lightning import LightningModule, Trainer

from cl_lightning.callbacks.task_metrics import TaskMetrics
from cl_lightning.errors import InputError, blame, some
from cl_lightning.files import read_text, replacing
from cl_lightning.runs import results
from cl_lightning.runs.checkpoint import read_checkpoint
from cl_lightning.runs.config import Settings, flatten
from cl_lightning.tasks import Mechanism, Scenario, TaskModule

CHECKPOINT = "last.ckpt"
SAVE_EVERY_SECONDS = 60.0
WORK_PER_SAVE = 30  # a checkpoint grows with the classes, so its cost is held to a share of the run
# The Trainer's settings that change what is learnt. The others may differ when a run resumes.
LEARNING = ("precision", "accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm")
CONFIG_HEADER = "# The resolved settings of this run.\n"


def differences(saved: Settings, given: Settings) -> list[str]:
    old, new = (flatten(each | {"trainer": {key: each["trainer"][key] for key in LEARNING}}) for each in (saved, given))
    return [key for key in old | new if old.get(key) != new.get(key) and key != "data.workers"]


class SameModel(Mechanism[TaskModule]):
    """Refuses data or weights that do not suit a stored run, before any image is encoded."""

    def __init__(self, path: Path, reported: results.Results) -> None:
        self.path, self.reported = path, reported

    def on_build(self, module: TaskModule) -> None:
        learnt = Scenario(tuple(self.reported["classes"]), tuple(self.reported["task_sizes"]))
        if odd := sorted(set(learnt.classes) ^ set(module.scenario.classes)):
            raise InputError(f"The data and {self.path} differ in the classes {some(odd)}.")
        if learnt != module.scenario:
            raise InputError(f"{self.path} learnt these classes in another order, or in other tasks.")
        weights, now = self.reported["provenance"]["weights"], module.describe()
        if module.holds_its_weights and module.trainer.state.fn != "fit":  # so no pretrained file was hashed
            now = weights | now
        if keys := [key for key in weights.keys() | now.keys() if weights.get(key) != now.get(key)]:
            raise InputError(f"{self.path} was trained on weights with another {some(sorted(keys))}.")


class RunFolder(Mechanism[TaskModule]):
    """Saves after each task and, within one, about once a minute, as far as that is cheap. Only rank 0 writes."""

    def __init__(self, path: Path, settings: Settings, metrics: TaskMetrics, started: float) -> None:
        self.path, self.settings, self.metrics = path, settings, metrics
        self.results: results.Results = {}  # as of the last checkpoint
        self._started = self._saved_at = started
        self._save_took = 0.0
        self._lock = FileLock(path / ".lock", timeout=0)

    def resume_point(self) -> tuple[Path | None, int]:
        """Return the checkpoint to go on from, if there is one, and its step. Refuse one with other settings."""
        if not (self.path / CHECKPOINT).exists():
            if (self.path / "results.json").exists():
                raise InputError(f"{self.path} holds results but no {CHECKPOINT}. Pass another --run_dir.")
            if (self.path / "config.yaml").exists() and CONFIG_HEADER not in read_text(self.path / "config.yaml"):
                raise InputError(f"A run would overwrite {self.path / 'config.yaml'}. Pass another --run_dir.")
            return None, 0
        checkpoint = read_checkpoint(self.path / CHECKPOINT)
        if keys := differences(checkpoint["settings"], self.settings):
            raise InputError(
                f"{self.path} holds a run with other settings of {some(keys, 10)}. Pass another --run_dir, "
                "or delete that folder."
            )
        self.results = checkpoint["results"]
        self._started -= self.results["provenance"]["seconds"]
        return self.path / CHECKPOINT, checkpoint["global_step"]

    def on_build(self, module: TaskModule) -> None:
        self._module = module
        if self.results:
            SameModel(self.path, self.results).on_build(module)
            if self.results["provenance"]["split_hash"] != module.data.describe()["split_hash"]:
                raise InputError(f"The images have changed since {self.path} began. Pass another --run_dir.")
        if module.trainer.is_global_zero:
            with blame(f"cannot write to {self.path}", OSError):
                try:
                    self._lock.acquire()
                except Timeout:
                    raise InputError(f"Another run is using {self.path}. Pass another --run_dir.") from None

    def release(self) -> None:
        self._lock.release()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._write("config.yaml", CONFIG_HEADER + yaml.safe_dump(self.settings, sort_keys=False, allow_unicode=True))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        tasks_done, since = len(self.metrics.matrix), time.monotonic() - self._saved_at
        pause = max(WORK_PER_SAVE * self._save_took, 0 if tasks_done > self._module.task else SAVE_EVERY_SECONDS)
        if trainer.strategy.broadcast(since >= pause) or tasks_done == len(self._module.scenario):
            started = time.monotonic()
            trainer.save_checkpoint(self.path / CHECKPOINT)
            self._saved_at = time.monotonic()
            self._save_took = self._saved_at - started

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["settings"] = self.settings
        checkpoint["results"] = self.results = results.collect(
            self._module, self.metrics, time.monotonic() - self._started
        )

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._write("results.json", json.dumps(self.results, indent=1))

    def _write(self, name: str, text: str) -> None:
        if self._module.trainer.is_global_zero:
            with blame(f"cannot write {self.path / name}", OSError), replacing(self.path / name) as partial:
                partial.write_text(text, encoding="utf-8")
