"""What a family of encoders provides, and how a model's name finds its family."""

import hashlib
import importlib
import logging
import pickle
import pkgutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import huggingface_hub
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cl_lightning.encoders.backends import Backend
from cl_lightning.encoders.tower import MISFITS, Preprocessing, Tower
from cl_lightning.utils.errors import InputError, blame
from cl_lightning.utils.files import file_sha256

LOADING_FAULTS = (*MISFITS, OSError, EOFError, ImportError, SafetensorError, pickle.UnpicklingError)
RAW_PIXELS = {"normalise": "false"}
DOWNLOAD_FAULTS = (OSError, RuntimeError, ValueError)


class _Adopting(TorchFunctionMode):
    """Leaves new parameters unfilled, and has them adopt a file's mapped tensors rather than copy them.

    Drawing weights that the file then replaces takes longer than reading it, and a copy doubles the peak memory.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, target = getattr(function, "__name__", ""), args[0] if args else (kwargs or {}).get("tensor")
        if isinstance(target, nn.Parameter):
            if name in ("uniform_", "normal_", "kaiming_uniform_", "kaiming_normal_", "erfinv_"):
                return target
            if name == "copy_" and args[1].shape == target.shape and args[1].is_floating_point():
                target.data = args[1]
                return target
        return function(*args, **kwargs or {})


@dataclass(frozen=True)
class Weights:
    """A model's weights. Nothing is downloaded, hashed or loaded until it is needed.

    A family of encoders is a subclass in a file of this package. It defines `models`, `find_files` and
    `load_tower`, and `fingerprint` if anything else decides its features.
    """

    model: str
    pretrained: str | None = None
    image_size: int | None = None
    normalise: bool = True

    has_text: ClassVar[bool] = False
    config_file: ClassVar[str | None] = None  # by which the family's repositories are known

    def __str__(self) -> str:
        return self.model if self.is_repository or not self.pretrained else f"{self.model} ({self.pretrained})"

    @classmethod
    def models(cls) -> list[str]:
        """Return the names of the family's models."""
        return []

    def is_known(self) -> bool:
        """Whether `model`, which is not a repository, is of this family."""
        return self.model in self.models()

    def find_files(self) -> list[Path]:
        """Return the weights file, then any others that decide the features. Download them if need be."""
        raise NotImplementedError

    @property
    def fingerprint(self) -> str:
        """All that decides the features, but no path. It is the key of the cache."""
        return f"{self.sha256} {self.model} {self.image_size}"

    def load_tower(self, backend: Backend, device: torch.device) -> Tower:
        raise NotImplementedError

    def as_asked(self, preprocessing: Preprocessing) -> Preprocessing:
        """Return the weights' own preprocessing, or that without its normalisation."""
        return preprocessing if self.normalise else preprocessing._replace(mean=(0.0,) * 3, std=(1.0,) * 3)

    def final_layers(self) -> tuple[nn.LayerNorm, Tensor]:
        """Return the norm of the last class token, and the matrix that projects it into the space of the texts."""
        raise InputError(f"{self} does not project a class token into a space of texts. Use one of CLIP's ViTs.")

    def text_features(self, texts: Sequence[str]) -> Iterator[tuple[Sequence[str], Tensor]]:
        """Yield the texts in batches, with their features. A family that `has_text` defines this."""
        raise NotImplementedError

    def canonical_names(self) -> tuple[str, str]:
        """Return `model` and `pretrained`, spelt one way. With a file as `pretrained`, `model` must suffice."""
        return self.model, self.pretrained or ""

    @property
    def is_repository(self) -> bool:
        """Whether `model` names a folder that brings its own config and weights."""
        return self.model.startswith(("hf-hub:", "local-dir:"))

    def repository_file(self, *names: str) -> Path | None:
        """Return the first of these files that the repository has."""
        scheme, _, place = self.model.partition(":")
        for name in names:
            with suppress(*DOWNLOAD_FAULTS):
                if (path := Path(place, name) if scheme == "local-dir" else hub_file(place, name)).is_file():
                    return path
        return None

    @property
    def names(self) -> dict[str, str]:
        """The names of these weights, without folders. No file need be there."""
        model, pretrained = (self.model, "") if self.is_repository else self.canonical_names()
        if model.startswith("local-dir:"):
            model = f"local-dir:{Path(model.partition(':')[2]).name}"
        size = {"image_size": str(self.image_size)} if self.image_size else {}
        return {"model": model, "pretrained": Path(pretrained).name} | size | ({} if self.normalise else RAW_PIXELS)

    def moved_to(self, copy: Path) -> dict[str, str]:
        """Return the encoder's settings for a local copy of these weights."""
        copy = copy.expanduser().absolute()
        if copy.is_dir():
            return {"model": f"local-dir:{copy}"}
        if not copy.is_file():
            raise InputError(f"--weights {copy} is neither a file nor a folder.")
        if self.is_repository:
            raise InputError(f"--weights must be a folder for {self}, with its {self.config_file}.")
        return {"model": self.names["model"], "pretrained": str(copy)}

    @cached_property
    def files(self) -> list[Path]:
        copy = "copy it into the Hugging Face cache" if self.model.startswith("hf-hub:") else "pass a copy as --weights"
        with blame(f"cannot get the weights of {self}. Without a network, {copy}. The cause", *DOWNLOAD_FAULTS):
            return self.find_files()

    @cached_property
    def sha256(self) -> str:
        """The hash of the weights file, or of a repository's files' hashes."""
        return joint_hash([file_sha256(path) for path in self.files])

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Build and load a network in this context. Each of its parameters must then come from the file."""
        what = "the weights" if self.is_repository else self.files[0]
        # Without the fork, a run's random numbers would depend on what is cached.
        with blame(f"cannot load {what} as {self.model}", *LOADING_FAULTS), torch.random.fork_rng([]), _Adopting():
            yield


@contextmanager
def quiet(library: str) -> Iterator[None]:
    """Hold back a library's warnings about missing or unused weights, which the caller checks for itself."""
    logger = logging.getLogger(library)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def hub_file(repository: str, name: str) -> Path:
    repository, _, revision = repository.partition("@")
    return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision or None))


def joint_hash(digests: Sequence[str]) -> str:
    return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()


def families() -> list[type[Weights]]:
    """Return the subclasses of `Weights` in this package's files, and in all other modules that are imported."""
    package = importlib.import_module(__package__)
    for module in pkgutil.iter_modules(package.__path__, f"{__package__}."):
        importlib.import_module(module.name)
    return sorted(Weights.__subclasses__(), key=lambda family: family.__module__)


def find_weights(given: Weights) -> Weights | None:
    """Ask the families in the order of their modules' names, and return the weights of the first that has the model."""
    for family in families():
        weights = family(*astuple(given))
        if weights.is_repository:
            if family.config_file and weights.repository_file(family.config_file):
                return weights
        elif weights.is_known():
            return weights
    return None
