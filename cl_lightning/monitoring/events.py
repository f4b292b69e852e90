"""TensorBoard's event file, and its records of all but numbers."""

import logging
import os
import time
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.loggers.logger import rank_zero_experiment
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard import FileWriter, SummaryWriter, summary

from cl_lightning.utils.errors import blame
from cl_lightning.utils.escaping import printable
from cl_lightning.utils.plots import Drawing, rendered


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


log = logging.getLogger(__name__)


def introduce(writer: SummaryWriter, layout: dict[str, dict[str, str]], settings: dict[str, Any]) -> None:
    """Write the layout of the charts, and the run's row of the hparams tab.

    With no record of an experiment, that tab has the columns of all runs, and not those of an arbitrary one.
    """
    charts = {part: {title: ["Multiline", [tags]] for title, tags in own.items()} for part, own in layout.items()}
    writer.add_custom_scalars(charts)
    row = {}
    for key, value in settings.items():
        if key.endswith(".class_path"):
            row[key.removesuffix(".class_path")] = value.rpartition(".")[2]
        elif value is not None:
            row[key] = value if type(value) in (int, float) else printable(str(value))
    writer._get_file_writer().add_summary(summary.hparams(row, {})[1])


def add(writer: SummaryWriter, tag: str, value: str | Tensor | Drawing, step: int) -> None:
    """Write Markdown, a histogram or a picture."""
    if isinstance(value, str):
        writer.add_text(tag, value, step)
    elif isinstance(value, Tensor):
        if len(finite := value[value.isfinite()].cpu().double()):
            writer.add_histogram(tag, finite, step, bins=60)
    else:
        try:
            picture = Summary.Value(tag=tag, image=Summary.Image(encoded_image_string=rendered(value)))
        except Exception:  # a mistake in a picture must not cost a run its last task
            log.exception("Left out the picture %r.", tag)
        else:
            writer._get_file_writer().add_summary(Summary(value=[picture]), step)
