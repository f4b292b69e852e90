"""A finished model, as a program uses it: `cl_lightning.fit(...)` and `cl_lightning.load(path)`."""

import os
import shlex
import shutil
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from cl_lightning.data.checking import refuse_unreadable
from cl_lightning.data.pipeline import PROBABILITIES, Encoded
from cl_lightning.data.sources.memory import Images, list_images, read_memory
from cl_lightning.encoders.settings import located
from cl_lightning.inference.stored import StoredModel
from cl_lightning.runs import config
from cl_lightning.runs.checkpoint import read_finished
from cl_lightning.runs.formats import CHECKPOINT, DESCRIPTION, is_export
from cl_lightning.tasks.samples import ImageRef
from cl_lightning.utils.errors import InputError, blame

PathLike = str | os.PathLike[str]

Flags = str | Sequence[object]


def _arguments(flags: Flags) -> list[str]:
    return shlex.split(flags) if isinstance(flags, str) else [str(flag) for flag in flags]


class Prediction(NamedTuple):
    path: str  # empty for an image that was made in memory
    label: str
    probability: float


class Model:
    """Predicts, learns more classes, and exports. `fit` and `load` make one."""

    def __init__(self, path: Path, device: torch.device, weights: Sequence[Path] = ()) -> None:
        self._path, self.device, self._weights = path.absolute(), device, weights
        self._classifier: Any = None

    def __repr__(self) -> str:
        return f"Model({str(self._path)!r})"

    @cached_property
    def _stored(self) -> StoredModel:
        """Read on first use, so that `fit` returns the results also of a method that cannot predict."""
        stored = StoredModel.read(self._path)
        return stored.with_encoder(lambda settings: located(settings, self._weights)) if self._weights else stored

    @property
    def results(self) -> dict[str, Any] | None:
        """The contents of the run's `results.json`. An export has none."""
        return None if is_export(self._path) else read_finished(self._path, or_earlier_task=True)[1]["results"]

    @property
    def classes(self) -> list[str]:
        return list(self._stored.description["classes"])

    @property
    def path(self) -> Path:
        """The run or the export that holds it."""
        return self._path.parent if is_export(self._path) and self._path.is_file() else self._path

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
        """Return each image's `top_k` likeliest classes. It takes paths, bytes, file objects and images in memory."""
        return list(self.stream(images, top_k))

    def probabilities(self, images: Images) -> Tensor:
        """Return a row for each image, with a column for each of `classes`."""
        rows = [probabilities for _, probabilities in self._run_over(list_images(images))]
        return torch.stack(rows) if rows else torch.empty(0, len(self.classes))

    def learn(
        self, folder: PathLike | Mapping[str, Images], run_dir: PathLike | None = None, flags: Flags = ()
    ) -> Self:
        """Add the classes of a folder, or of a mapping from their names to their images, in a new run folder.

        This object becomes that model, and the old files stay.
        """
        from cl_lightning.runs import verbs  # Lightning takes a while to import

        index = [f"--trainer.devices=[{self.device.index}]"] if self.device.index else []
        flags = [f"--trainer.accelerator={self.device.type}", *index, *_arguments(flags)]
        if not isinstance(folder, str | os.PathLike | Mapping):
            raise InputError('`learn` takes a folder, or each class\'s images by its name, as in {"cat": images}.')
        data = read_memory(folder) if isinstance(folder, Mapping) else Path(folder)
        run = verbs.learn(self.path, data, None if run_dir is None else Path(run_dir), flags, self._weights)
        self._path, self._classifier = run.absolute(), None
        vars(self).pop("_stored", None)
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


def fit(*configs: PathLike, run_dir: PathLike | None = None, flags: Flags = ()) -> Model:
    """Run or resume as `cl-lightning fit` does, and return the model, with its `results`.

    Args:
        configs: Bundled names or YAML files: an experiment, then overlays.
        run_dir: The run folder. By default runs/CONFIGS_seedN.
        flags: Those of the command, such as `["--data.root", "photos"]`.
    """
    if not (names := [os.fspath(name) for name in configs]):
        raise InputError('`fit` needs a config, such as "digits.yaml".')
    settings, folder = (
        config.load(names),
        [] if run_dir is None else [f"--run_dir={Path(run_dir).expanduser().absolute()}"],
    )
    from cl_lightning.runs import verbs  # Lightning takes a while to import

    outcome = verbs.fit(settings, config.run_name(names), [*_arguments(flags), *folder])
    return Model(outcome.path, outcome.device)


def load(path: PathLike, device: str | None = None, weights: PathLike | Sequence[PathLike] | None = None) -> Model:
    """Open a finished run or an export.

    Args:
        device: Such as `cpu` or `cuda:1`. By default an accelerator, if there is one.
        weights: A local copy of the encoder's weights, as a file or a folder, or a list with one for each encoder. Its
            hash must be the one that the model knows.
    """
    copies = [
        Path(each).expanduser().absolute()
        for each in ([weights] if isinstance(weights, str | os.PathLike) else weights or ())
    ]
    with blame(f"cannot use the device {device}", RuntimeError, AssertionError):
        chosen = device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
        model = Model(Path(path).expanduser(), torch.empty(0, device=chosen).device, copies)
    _ = model.classes  # so that a bad file is refused now
    return model
