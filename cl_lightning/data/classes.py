"""Which classes a run learns, by what names, and in what order."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from cl_lightning.data.sources.source import Source, canonical
from cl_lightning.utils.errors import InputError, some
from cl_lightning.utils.files import read_text
from cl_lightning.utils.seeding import stable_hash


@dataclass(frozen=True)
class Benchmark:
    """A published set of classes. `order` indexes `names`, and `ids` are their ImageNet ids, if they have any."""

    title: str
    names: list[str]
    order: list[int]
    ids: Sequence[str] = ()

    @classmethod
    def load(cls, title: str | None) -> Benchmark | None:
        entry = json.loads(files(__package__).joinpath("benchmarks.json").read_text(encoding="utf-8")).get(title)
        return cls(str(title), **entry) if entry else None

    def pick(self, source: Source, root: object) -> Source:
        """Keep this benchmark's classes, which the source may call by id or by name."""
        label_of = {name: label for label, name in enumerate(source.classes)}
        keys = self.ids if self.ids and label_of.keys().isdisjoint(self.names) else self.names
        if missing := [key for key in keys if key not in label_of]:
            raise InputError(
                f"{root} lacks {len(missing)} of the {len(keys)} classes of {self.title}: {some(missing)}. "
                "For other data, pass --data.benchmark null."
            )
        return source.select([label_of[key] for key in keys], self.names)


def pick_caltech256(source: Source, root: object) -> Source:
    """Keep the first 250 of the folders that are named as in `001.ak47`, which split evenly into 5 or 10 tasks."""
    label_of = {name.partition(".")[0]: label for label, name in enumerate(source.classes)}
    numbers = [f"{number:03}" for number in range(1, 251)]
    if missing := [number for number in numbers if number not in label_of]:
        raise InputError(f"{root} lacks Caltech-256's folders {some(missing)}. Pass its folder 256_ObjectCategories.")
    labels = [label_of[number] for number in numbers]
    return source.select(labels, [source.classes[label].split(".", 1)[-1] for label in labels])


def readable_names(classes: list[str]) -> list[str]:
    """Replace ImageNet ids by the names that CLIP's authors gave them, or by WordNet's where those fail."""
    if not any(re.fullmatch(r"n\d{8}", name) for name in classes):
        return classes
    from open_clip import IMAGENET_CLASSNAMES
    from timm.data import ImageNetInfo

    uses = Counter(IMAGENET_CLASSNAMES)
    wordnet = ImageNetInfo("imagenet-22k").label_descriptions(as_dict=True)
    clip = zip(ImageNetInfo().label_names(), IMAGENET_CLASSNAMES, strict=True)
    name_of = dict(wordnet) | {key: name for key, name in clip if uses[name] == 1}  # type: ignore[arg-type]
    return [name_of.get(name, name) for name in classes]


def learning_order(classes: list[str], class_order: list[int] | list[str] | int | str | Path) -> list[int]:
    """Return the labels in the order to learn them: as listed, also in a file, shuffled by a seed, or `natural`."""
    labels = list(range(len(classes)))
    if isinstance(class_order, str):
        return labels
    if isinstance(class_order, int):
        return sorted(labels, key=lambda label: stable_hash(class_order, classes[label]))
    if isinstance(class_order, Path):
        if not class_order.exists():
            raise InputError(f"--data.class_order {class_order} is no file, [list] or seed, nor `natural`.")
        given = [canonical(line.strip()) for line in read_text(class_order).split("\n") if line]
        what, are_numbers = f"--data.class_order {class_order}", all(entry.isdecimal() for entry in given)
    else:
        given = [canonical(str(entry)) for entry in class_order]
        what, are_numbers = "--data.class_order", all(isinstance(entry, int) for entry in class_order)
    by_name = not are_numbers or set(given) == set(classes)
    label_of = dict(zip(classes if by_name else map(str, labels), labels, strict=True))
    faults = {
        "unknown": [entry for entry in given if entry not in label_of],
        "repeated": [entry for entry, uses in Counter(given).items() if uses > 1],
        "missing": sorted(label_of.keys() - set(given), key=label_of.__getitem__),
    }
    if found := "; ".join(f"{fault}: {some(entries)}" for fault, entries in faults.items() if entries):
        raise InputError(f"{what} must list each of the {len(classes)} classes once ({found}).")
    return [label_of[entry] for entry in given]
