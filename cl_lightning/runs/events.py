"""TensorBoard's event file."""

import os
import time
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.loggers.logger import rank_zero_experiment
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import FileWriter, SummaryWriter

from cl_lightning.errors import blame


class _EventFile:
    """Writes each event at once. TensorBoard's thread would lose some to a kill, and can hang on a full disk."""

    def __init__(self, folder: str) -> None:
        self._path = Path(folder, f"events.out.tfevents.{time.time():.6f}.{os.getpid()}")

    def write(self, record: bytes) -> None:
        with blame(f"cannot write {self._path}", OSError), self._path.open("ab") as file:
            file.write(record)

    def add_event(self, event: Event) -> None:
        RecordWriter(self).write(event.SerializeToString())

    def get_logdir(self) -> str:
        return str(self._path.parent)

    def flush(self) -> None:
        """Nothing is held back."""

    close = flush


class _FileWriter(FileWriter):
    def __init__(self, folder: str, purge_step: int | None) -> None:
        self.event_writer: Any = _EventFile(folder)
        self.add_event(Event(file_version="brain.Event:2"))
        if purge_step is not None:
            self.add_event(Event(session_log=SessionLog(status=SessionLog.START)), purge_step)


class _SummaryWriter(SummaryWriter):
    file_writer: Any
    all_writers: Any

    def _get_file_writer(self) -> FileWriter:
        if self.file_writer is None:
            self.file_writer = _FileWriter(self.log_dir, self.purge_step)
            self.all_writers, self.purge_step = {self.log_dir: self.file_writer}, None
        return self.file_writer


class EventLogger(TensorBoardLogger):
    """Writes into the run folder itself, and drops what an interrupted run logged after its checkpoint's `step`."""

    def __init__(self, folder: Path, step: int) -> None:
        super().__init__(folder, name="", version="", default_hp_metric=False)
        self._step = step

    @property
    @rank_zero_experiment
    def experiment(self) -> SummaryWriter:
        self._experiment = self._experiment or _SummaryWriter(self.log_dir, purge_step=self._step + 1)
        return self._experiment

    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        for name, value in metrics.items():  # the base class would blame a full disk on the value
            self.experiment.add_scalar(name, value, step)

    def save(self) -> None:
        """Write no hparams.yaml: config.yaml has the settings."""
