"""The run folder: `config.yaml`, `last.ckpt` and `results.json`, beside TensorBoard's events."""

import json
import shutil
import time
from pathlib import Path
from typing import Any

import torch
import yaml
from filelock import FileLock, Timeout
from lightning import LightningModule, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO

from cl_lightning.callbacks.task_metrics import TaskMetrics
from cl_lightning.errors import InputError, blame, some
from cl_lightning.files import read_text, replacing
from cl_lightning.runs import results
from cl_lightning.runs.checkpoint import CHECKPOINT, FORMAT_VERSION, read_checkpoint
from cl_lightning.runs.config import Settings, flatten
from cl_lightning.runs.stored import is_export
from cl_lightning.tasks import Mechanism, TaskModule

SAVE_EVERY_SECONDS = 60.0
WORK_PER_SAVE = 30  # a checkpoint grows with the classes, so its cost is held to a share of the run
# The Trainer's settings that change what is learnt. The others may differ when a run resumes.
LEARNING = ("precision", "accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm")
FREE = ("data.workers", "model.encoder.model", "model.encoder.pretrained")  # `SameWeights` checks the last two
CONFIG_HEADER = "# The resolved settings of this run.\n"


def differences(saved: Settings, given: Settings) -> list[str]:
    old, new = (flatten(each | {"trainer": {key: each["trainer"][key] for key in LEARNING}}) for each in (saved, given))
    return [key for key in old | new if old.get(key) != new.get(key) and key not in FREE]


class CheckpointIO(TorchCheckpointIO):
    """Stamps the format version, and never leaves half a file."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with blame(f"cannot write {path}", OSError, RuntimeError), replacing(Path(path)) as partial:
            torch.save(checkpoint | {"format_version": FORMAT_VERSION}, partial)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))


class SameWeights(Mechanism[TaskModule]):
    """Refuses pretrained weights other than a stored run's, before any image is encoded."""

    def __init__(self, path: Path, reported: results.Results) -> None:
        self.path, self.reported = path, reported

    def on_build(self, module: TaskModule) -> None:
        weights, now = self.reported["provenance"]["weights"], module.describe()
        # A features folder need not have a hash, and a checkpoint with all weights needs no file to take one of.
        keys = (weights.keys() | now.keys()) - ({"sha256"} - (weights.keys() & now.keys()))
        if "sha256" in keys and weights["sha256"] == now["sha256"]:  # a file or a folder may have been renamed
            keys -= {"pretrained", "model"} if weights["model"].startswith("local-dir:") else {"pretrained"}
        if odd := [key for key in keys if weights.get(key) != now.get(key)]:
            raise InputError(f"{self.path} was trained on weights with another {some(sorted(odd))}.")


class RunFolder(Mechanism[TaskModule]):
    """Saves after each task and, within one, about once a minute, as far as that is cheap. Only rank 0 writes."""

    def __init__(self, path: Path, settings: Settings, metrics: TaskMetrics, started: float) -> None:
        self.path, self.settings, self.metrics = path, settings, metrics
        self.results: results.Results = {}  # as of the last checkpoint
        self._started = self._saved_at = started
        self._save_took = 0.0
        self._lock = FileLock(path / ".lock", timeout=0)
        self._learnt = torch.empty(0)  # the images' fingerprints
        self._is_new = not path.exists()

    def resume_point(self) -> tuple[Path | None, int]:
        """Return the checkpoint to go on from, if there is one, and its step. Refuse one with other settings."""
        if not (self.path / CHECKPOINT).exists():
            if is_export(self.path):
                raise InputError(f"{self.path} holds an exported model. Pass another --run_dir.")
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
        self.results, self._learnt = checkpoint["results"], checkpoint["learnt_images"]
        self._started -= self.results["provenance"]["seconds"]
        return self.path / CHECKPOINT, checkpoint["global_step"]

    def on_build(self, module: TaskModule) -> None:
        self._module = module
        learnt, self._learnt = self._learnt, module.data.learnt_images(results.learns_scored(module))
        if self.results:
            SameWeights(self.path, self.results).on_build(module)
            provenance, now = self.results["provenance"], results.sources(module)
            if provenance.get("learnt_from") != now["learnt_from"]:
                raise InputError(f"{self.path} holds a run that began from another model. Pass another --run_dir.")
            is_same = provenance["split_hash"] == now["split_hash"] and (not len(learnt) or learnt.equal(self._learnt))
            if not is_same or results.scenario(self.results) != module.scenario:
                raise InputError(f"The images have changed since {self.path} began. Pass another --run_dir.")
        if module.trainer.is_global_zero:
            with blame(f"cannot write to {self.path}", OSError):
                try:
                    self._lock.acquire()
                except Timeout:
                    raise InputError(f"Another run is using {self.path}. Pass another --run_dir.") from None

    def release(self) -> None:
        """Unlock the folder, and remove it if the run was refused before it wrote anything."""
        is_unused = self._lock.is_locked and [path.name for path in self.path.iterdir()] == [".lock"]
        self._lock.release()
        if is_unused and self._is_new:
            shutil.rmtree(self.path, ignore_errors=True)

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
        checkpoint["settings"], checkpoint["learnt_images"] = self.settings, self._learnt
        checkpoint["learnt_before"] = self._module.data.learnt_before
        checkpoint["results"] = self.results = results.collect(
            self._module, self.metrics, time.monotonic() - self._started
        )

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._write("results.json", json.dumps(self.results, indent=1))

    def _write(self, name: str, text: str) -> None:
        if self._module.trainer.is_global_zero:
            with blame(f"cannot write {self.path / name}", OSError), replacing(self.path / name) as partial:
                partial.write_text(text, encoding="utf-8")
