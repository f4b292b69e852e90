"""Several encoders side by side."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from cl_lightning.data.cache import FeatureCache
from cl_lightning.data.pipeline import Resize
from cl_lightning.encoders.encoder import Encoder
from cl_lightning.encoders.table import columns
from cl_lightning.encoders.tower import Tower
from cl_lightning.encoders.weights import joint_hash
from cl_lightning.tasks.distributed import Ranks
from cl_lightning.tasks.samples import Framing, ImageRef, Layers
from cl_lightning.utils.errors import InputError
from cl_lightning.utils.tables import empty_table


def _prefix(index: int) -> str:
    return f"{index + 1}." if index else ""


def _by_part(outputs: Sequence[str], count: int) -> Iterator[tuple[int, list[str]]]:
    """Yield the index of each part of which outputs are asked, with its own names for them.

    >>> list(_by_part(["3.features", "features", "3.mean_2"], 3))
    [(2, ['features', 'mean_2']), (0, ['features'])]
    """
    indices, asked = {_prefix(index): index for index in range(count)}, dict[int, list[str]]()
    for name in outputs:
        number, dot, own = name.rpartition(".")
        if number + dot not in indices:
            raise InputError(f"These {count} encoders have no output {name!r}. Those of the second start with `2.`.")
        asked.setdefault(indices[number + dot], []).append(own)
    yield from asked.items()


class Towers:
    """Towers side by side, which take a tuple of pixels: one tensor for each, in its own size."""

    def __init__(self, parts: Sequence[Tower]) -> None:
        self.parts, self.device = parts, parts[0].device

    @property
    def resize(self) -> tuple[Resize, ...]:
        return tuple(part.resize for part in self.parts)

    def run(self, pixels: Sequence[Tensor], outputs: Sequence[str]) -> dict[str, Tensor]:
        return {
            _prefix(index) + name: values
            for index, names in _by_part(outputs, len(self.parts))
            for name, values in self.parts[index].run(pixels[index], names).items()
        }

    __call__, run_over = Tower.__call__, Tower.run_over


class Concatenation(Encoder):
    """Several encoders side by side, each with its own preprocessing and its own entries in the cache.

    The first one's outputs have their plain names, and text comes from it alone. The second one's are `2.features`,
    `2.class_11` and so on.

    Args:
        encoders: Each one's settings, such as `[{model: ViT-B-16}, {model: resnet18.a1_in1k}]`.
    """

    def __init__(self, encoders: list[Encoder]) -> None:
        self.parts: list[Encoder] = [
            part for each in encoders for part in (each.parts if isinstance(each, Concatenation) else [each])
        ]
        if not self.parts:
            raise InputError("A Concatenation needs at least one encoder in `encoders`.")

    def __str__(self) -> str:
        return " + ".join(map(str, self.parts))

    @property
    def framing(self) -> Framing:
        return self.parts[0].framing

    @framing.setter
    def framing(self, framing: Framing) -> None:
        for part in self.parts:
            part.framing = framing

    @property
    def version(self) -> int:
        return self.parts[0].version

    @version.setter
    def version(self, version: int) -> None:
        for part in self.parts:
            part.version = version

    def expect(self, sha256: str) -> None:
        self._check_hash(sha256, self.sha256)

    @property
    def has_text(self) -> bool:
        return self.parts[0].has_text

    @property
    def sha256(self) -> str:
        return joint_hash([part.sha256 for part in self.parts])

    @property
    def names(self) -> dict[str, str]:
        """The parts' names, joined. A part at the size that it was trained on has the `image_size` null."""
        names = [part.names for part in self.parts]
        keys = dict.fromkeys(key for each in names for key in each)
        return {key: " + ".join(each.get(key, "null") for each in names) for key in keys}

    def tower(self, device: torch.device) -> Towers:  # type: ignore[override]
        return Towers([part.tower(device) for part in self.parts])

    def layers(self, device: torch.device) -> list[Layers]:
        return [part.layers(device)[0]._replace(prefix=_prefix(index)) for index, part in enumerate(self.parts)]

    def release(self) -> None:
        for part in self.parts:
            part.release()

    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        return self.parts[0].encode_texts(texts)

    def final_layers(self) -> tuple[nn.LayerNorm, Tensor]:
        return self.parts[0].final_layers()

    def caches(self, outputs: Sequence[str], device: torch.device) -> dict[str, FeatureCache]:
        return {
            _prefix(index) + name: cache
            for index, names in _by_part(outputs, len(self.parts))
            for name, cache in self.parts[index].caches(names, device).items()
        }

    def table(
        self,
        images: Sequence[ImageRef],
        keys: Sequence[bytes],
        outputs: Sequence[str],
        ranks: Ranks,
        are_checked: bool = False,
    ) -> tuple[Tensor, dict[str, int]]:
        found: dict[str, Tensor] = {}
        for index, names in _by_part(outputs, len(self.parts)):
            its_own = columns(*self.parts[index].table(images, keys, names, ranks, are_checked))
            found |= {_prefix(index) + name: values for name, values in its_own.items()}
        widths = {name: found[name].shape[1] for name in outputs}
        table = empty_table(len(images), sum(widths.values()))
        return torch.cat([found[name] for name in widths], dim=1, out=table), widths
