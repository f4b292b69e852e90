"""ENGINE's descriptions: short sentences on how each class looks different from each other class."""

import json
from collections.abc import Sequence
from itertools import permutations
from pathlib import Path

from cl_lightning.encoders.prompts import as_written
from cl_lightning.utils.errors import InputError, blame
from cl_lightning.utils.files import read_text


def read_descriptions(path: Path, classes: Sequence[str]) -> dict[tuple[int, int], list[str]]:
    """Return the sentences of each ordered pair of labels, from JSON of the form {class: {other class: [sentence]}}."""
    with blame(f"{path} must map each class to the other classes, and those to sentences", ValueError, AttributeError):
        pairs = json.loads(read_text(path)).items()
        given = {(as_written(own), as_written(other)): x for own, others in pairs for other, x in others.items()}
    found = {}
    for (first, own), (second, other) in permutations(enumerate(classes), 2):
        sentences = given.get((as_written(own), as_written(other)))
        if not (isinstance(sentences, list) and sentences and all(isinstance(each, str) for each in sentences)):
            raise InputError(f"{path} has no list of sentences on how {own!r} differs from {other!r}.")
        found[first, second] = sentences
    return found
