"""A stored run that the present one builds on."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from cl_lightning.tasks.scenario import Scenario
from cl_lightning.utils.files import file_sha256


@dataclass(frozen=True)
class PreviousRun:
    """The module and the DataModule each `follow` it, before they are set up."""

    purpose: Literal["resume", "learn", "test"]
    path: Path  # of the checkpoint
    checkpoint: dict[str, Any]
    overridden: frozenset[str] = frozenset()  # the data's settings that flags have set anew

    @property
    def provenance(self) -> dict[str, Any]:
        return self.checkpoint["results"]["provenance"]

    @property
    def scenario(self) -> Scenario:
        return Scenario(*(tuple(self.checkpoint["results"][key]) for key in ("classes", "task_sizes")))

    @property
    def weights(self) -> dict[str, Tensor]:
        return self.checkpoint["state_dict"]

    @cached_property
    def sha256(self) -> str:
        return file_sha256(self.path)


def grown(old: Tensor, fresh: Tensor) -> Tensor:
    """Return a copy of `fresh` that starts with `old` along every axis.

    >>> import torch
    >>> grown(torch.ones(1, 2), torch.zeros(2, 3)).tolist()
    [[1.0, 1.0, 0.0], [0.0, 0.0, 0.0]]
    """
    result = fresh.detach().clone()
    result[tuple(map(slice, old.shape))] = old
    return result
