"""A finished model, as a program uses it: `cl_lightning.load(path)`."""

import os
import shutil
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from PIL import Image
from torch import Tensor

from cl_lightning.data.checking import refuse_unreadable
from cl_lightning.data.images import FileImage, PillowImage
from cl_lightning.data.pipeline import PROBABILITIES, Encoded
from cl_lightning.data.sources.folders import images_below, warn_of
from cl_lightning.encoders.settings import located
from cl_lightning.inference.stored import StoredModel
from cl_lightning.runs.formats import CHECKPOINT, DESCRIPTION
from cl_lightning.tasks.samples import ImageRef
from cl_lightning.utils.errors import InputError, blame

PathLike = str | os.PathLike[str]
Images = PathLike | Image.Image | Iterable[PathLike | Image.Image]


class Prediction(NamedTuple):
    path: str  # empty for an image that was made in memory
    label: str
    probability: float


def list_images(images: Images) -> list[ImageRef]:
    """Replace each folder by the images below it, in the order of their names."""
    found: list[ImageRef] = []
    left_out: list[str] = []
    for each in [images] if isinstance(images, str | os.PathLike | Image.Image) else images:
        if isinstance(each, Image.Image):
            found.append(PillowImage(each))
        elif not isinstance(each, str | os.PathLike):
            raise InputError(f"Images must be paths or Pillow's images, not {type(each).__name__}.")
        elif not (path := Path(each).expanduser()).exists():
            raise InputError(f"There is no file or folder {path}.")
        elif not path.is_dir():
            found.append(FileImage(str(path)))
        elif below := [image for _, image in images_below(path, left_out)]:
            found += below
        else:
            raise InputError(f"{path} holds no images.")
    warn_of(left_out)
    return found


class Model:
    """Predicts, learns more classes, and exports. `load` makes one."""

    def __init__(self, stored: StoredModel, device: torch.device, weights: Sequence[Path] = ()) -> None:
        self._stored, self.device, self._weights = stored, device, weights
        self._classifier: Any = None

    @property
    def classes(self) -> list[str]:
        return list(self._stored.description["classes"])

    @property
    def path(self) -> Path:
        """The run or the export that holds it."""
        return self._stored.path

    def _run_over(self, images: Sequence[ImageRef]) -> Iterator[tuple[ImageRef, Tensor]]:
        """Load the weights now, and go through the images on demand."""
        self._classifier = self._classifier or self._stored.classifier(self.device)
        return self._rows(images, self._classifier.run_over(images))

    def _rows(self, images: Sequence[ImageRef], batches: Generator[Encoded]) -> Iterator[tuple[ImageRef, Tensor]]:
        faults = []
        with closing(batches):
            for rows, outputs, its_faults in batches:
                faults += its_faults
                for row, probabilities in zip(rows, outputs[PROBABILITIES].cpu() if rows else (), strict=True):
                    if not probabilities.isfinite().all():
                        raise InputError(f"The output of {self.path} for {images[row]} is not finite.")
                    yield images[row], probabilities
        refuse_unreadable(faults, way_out="")

    def stream(self, images: Images, top_k: int = 1) -> Iterator[Prediction]:
        """Yield what `predict` returns, as it comes. Unreadable images raise one error, after all the others."""
        if top_k < 1:
            raise InputError(f"top_k must be at least 1, not {top_k}.")
        classes = self.classes
        return (
            Prediction(str(image), classes[label], probabilities[label].item())
            for image, probabilities in self._run_over(list_images(images))
            for label in probabilities.argsort(descending=True, stable=True)[:top_k].tolist()
        )

    def predict(self, images: Images, top_k: int = 1) -> list[Prediction]:
        """Return each image's `top_k` likeliest classes. It takes files, folders and Pillow's images."""
        return list(self.stream(images, top_k))

    def probabilities(self, images: Images) -> Tensor:
        """Return a row for each image, with a column for each of `classes`."""
        rows = [probabilities for _, probabilities in self._run_over(list_images(images))]
        return torch.stack(rows) if rows else torch.empty(0, len(self.classes))

    def learn(self, folder: PathLike, run_dir: PathLike | None = None, flags: Sequence[str] = ()) -> Self:
        """Add a folder's classes, in a new run folder. This object becomes that model, and the old files stay."""
        from cl_lightning.runs import verbs  # Lightning takes a while to import

        index = [f"--trainer.devices=[{self.device.index}]"] if self.device.index else []
        flags = [f"--trainer.accelerator={self.device.type}", *index, *flags]
        run = verbs.learn(self.path, Path(folder), None if run_dir is None else Path(run_dir), flags, self._weights)
        self._stored, self._classifier = StoredModel.read(run.absolute()), None
        return self

    def export(self, out: PathLike, format: str = "safetensors") -> None:
        """Write what predicting needs into the folder `out`. The format `onnx` adds `model.onnx`."""
        out = Path(out).expanduser()
        if format not in ("safetensors", "onnx"):
            raise InputError(f"The format must be safetensors or onnx, not {format!r}.")
        if taken := next((path for path in out.glob("*") if path.name.startswith(("model.", CHECKPOINT))), None):
            raise InputError(f"{taken} is there already. Export to another folder.")
        partial = out / ".partial"
        with blame(f"cannot write to {out}", OSError):
            shutil.rmtree(partial, ignore_errors=True)  # what an interrupted export left
            partial.mkdir(parents=True)
            try:
                if format == "onnx":
                    from cl_lightning.inference.onnx import write_onnx

                    write_onnx(self._stored, partial)
                self._stored.write(partial)
                for path in sorted(partial.iterdir(), key=lambda path: path.name == DESCRIPTION):
                    path.replace(out / path.name)
            finally:
                shutil.rmtree(partial)


def load(path: PathLike, device: str | None = None, weights: PathLike | Sequence[PathLike] | None = None) -> Model:
    """Open a finished run or an export.

    Args:
        device: Such as `cpu` or `cuda:1`. By default an accelerator, if there is one.
        weights: A local copy of the encoder's weights, as a file or a folder, or a list with one for each encoder. Its
            hash must be the one that the model knows.
    """
    stored = StoredModel.read(Path(path).expanduser().absolute())
    copies = [
        Path(each).expanduser().absolute()
        for each in ([weights] if isinstance(weights, str | os.PathLike) else weights or ())
    ]
    if copies:
        stored = stored.with_encoder(lambda settings: located(settings, copies))
    with blame(f"cannot use the device {device}", RuntimeError, AssertionError):
        chosen = device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
        return Model(stored, torch.empty(0, device=chosen).device, copies)
