"""Small problems for the deep head, drawn from a features folder, and their scores."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torchmetrics.functional.classification import multiclass_calibration_error

from cl_lightning.clip import ClipModule
from cl_lightning.data.sources.features import read_features
from cl_lightning.encoders import Encoder
from cl_lightning.encoders.table import columns
from cl_lightning.heads import DeepHead, Task
from cl_lightning.heads.deep import TOKENS
from cl_lightning.tasks.samples import Samples

MOST_HELD_OUT = 100  # of a class


class Draw(NamedTuple):
    task: Task
    widths: dict[str, int]
    scored: torch.Tensor
    labels: torch.Tensor

    def deep_head(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the scored images' logits and labels."""
        (head := DeepHead()).widths = self.widths
        head.build(len(self.task.classes), self.scored.shape[1])
        head.fit(self.task)
        return head(self.scored), self.labels

    def zero_shot(self) -> tuple[torch.Tensor, torch.Tensor]:
        return F.normalize(self.scored[:, : self.task.text.shape[1]]) @ self.task.text.T, self.labels


def _outputs(samples: Samples, widths: dict[str, int], names: Iterable[str]) -> torch.Tensor:
    found = columns(samples.features(), widths)
    return torch.cat([found[name] for name in names], dim=1)


class Pool:
    """With `on_test`, a draw is scored on its classes' test images. Otherwise it holds out a quarter of the others."""

    def __init__(self, folder: Path, on_test: bool = False, tokens: Sequence[str] = TOKENS) -> None:
        source = read_features(folder)
        self.source, self.classes, origin = source, len(source.classes), source.origin
        self.widths = {name: origin.widths[name] for name in DeepHead(tokens).outputs(origin.layers)}
        self.train = _outputs(source.train, origin.widths, self.widths)
        self.test = _outputs(source.test, origin.widths, self.widths) if on_test else None
        self.text = None
        if origin.texts:  # `encode` writes one for each class, in their order
            self.text = 100 * F.normalize(torch.stack([*origin.texts.values()]))
        elif " + " not in origin.encoder["model"] and (clip := Encoder(origin.encoder["model"])).has_text:
            self.text = 100 * F.normalize(clip.encode_texts(ClipModule().prompts(source.classes)))

    def draw(self, counts: Sequence[int], is_named: bool, seed: int) -> Draw:
        """Draw a class for each count, and up to that many images of it."""
        generator, train = torch.Generator().manual_seed(seed), self.source.train
        chosen = torch.randperm(self.classes, generator=generator)[: len(counts)]
        order = torch.randperm(len(train), generator=generator)
        rows = [order[train.labels[order] == label] for label in chosen]
        if self.test is None:
            held_out, rows = zip(*(x.tensor_split([min(len(x) // 4, MOST_HELD_OUT)]) for x in rows), strict=True)
            scored = [self.train[x] for x in held_out]
        else:
            scored = [self.test[self.source.test.labels == label] for label in chosen]
        learnt = [x[:count] for x, count in zip(rows, counts, strict=True)]
        names, text = [f"{n:04}" for n in range(len(counts))], self.text[chosen] if is_named else None
        task = Task(self.train[torch.cat(learnt)], _labels(learnt), names, train.scenes[torch.cat(learnt)], text, seed)
        return Draw(task, self.widths, torch.cat(scored), _labels(scored))


def _labels(classes: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.arange(len(classes)).repeat_interleave(torch.tensor([len(rows) for rows in classes]))


class Scores(NamedTuple):
    """All but the cross-entropy are in percent. The calibration error is over 15 bins."""

    accuracy: float
    recall: float  # of the first classes
    ece: float
    cross_entropy: float


def pooled_scores(draws: Iterable[tuple[torch.Tensor, torch.Tensor]], first: int = 3) -> Scores:
    """Score the logits and labels of several draws together."""
    logits, labels = map(torch.cat, zip(*draws, strict=True))
    right = (logits.argmax(1) == labels).double()
    error = multiclass_calibration_error(logits.softmax(1), labels, logits.shape[1])
    percents = (100 * x.item() for x in (right.mean(), right[labels < first].mean(), error))
    return Scores(*percents, F.cross_entropy(logits, labels).item())
