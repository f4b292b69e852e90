"""TensorBoard's records of all but numbers."""

import logging

from tensorboard.compat.proto.summary_pb2 import Summary
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter, summary

from cl_lightning.drawing import Drawing, rendered
from cl_lightning.escaping import printable
from cl_lightning.runs.config import Settings
from cl_lightning.runs.identity import that_matter

log = logging.getLogger(__name__)


def introduce(writer: SummaryWriter, layout: dict[str, dict[str, str]], settings: Settings) -> None:
    """Write the layout of the charts, and the run's row of the hparams tab.

    With no record of an experiment, that tab has the columns of all runs, and not those of an arbitrary one.
    """
    charts = {part: {title: ["Multiline", [tags]] for title, tags in own.items()} for part, own in layout.items()}
    writer.add_custom_scalars(charts)
    row = {}
    for key, value in that_matter(settings).items():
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
