"""Reads a table of paths and labels, as spreadsheets, Hugging Face and Roboflow write it."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from cl_lightning.data.images import SUFFIXES
from cl_lightning.data.sources.source import canonical, split_named_in
from cl_lightning.utils.errors import InputError, blame, some
from cl_lightning.utils.files import read_text

# Column names without case, blanks or punctuation. Where a table has several, the first in these lists counts.
PATHS = ("path", "filepath", "imagepath", "imgpath", "filename", "file", "imagename", "image", "img", "imageid", "id")
LABELS = ("label", "labelname", "classname", "class", "category", "finelabel", "target", "classid")
SPLITS = ("split", "subset", "set", "dataset")
NO_LABELS = ("text", "caption", "description", "prompt", "fold", "kfold", *SPLITS)
MISSING = ("NaN", "nan", "N/A", "n/a", "#N/A")  # as pandas, spreadsheets and people write no label
DELIMITERS = ",;\t|"
LINES_ABOVE_HEADER = 20
Line = tuple[int, list[str]]  # its number, and its cells


class NoLabelsError(InputError):
    """A table that is about something else."""


class Row(NamedTuple):
    line: int
    path: str
    label: str  # empty for an image that has none
    split: str | None


class Table(NamedTuple):
    path: Path
    rows: list[Row]
    header: list[str]
    is_guess: bool  # whether the labels are just the only other column, whatever it is called


def _column(header: Sequence[str], names: Sequence[str]) -> int | None:
    words = [re.sub(r"[\W_]", "", cell.casefold()) for cell in header]
    return next((words.index(word) for name in names for word in (name, f"{name}s") if word in words), None)


def _names_an_image(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES)


def _cell(text: object) -> str:
    """Also undo the quote that keeps a spreadsheet from running a cell as a formula."""
    return canonical(re.sub(r"^'(?=[=+@-])", "", str(text).replace("\0", "").strip()))


def _json_lines(path: Path) -> list[Line]:
    records = {}
    for number, text in enumerate(read_text(path).split("\n"), start=1):
        with blame(f"{path}, line {number} is no JSON object", ValueError, TypeError):
            if text:
                records[number] = {**json.loads(text)}
    keys = (key for record in records.values() for key, value in record.items() if not isinstance(value, dict))
    header = list(dict.fromkeys(keys))
    if (label := _column(header, LABELS)) is not None:
        for number, record in records.items():
            if isinstance(labels := record.get(header[label]), list):
                record[header[label]] = _only(labels, path, number)
    cells = {n: ["" if each.get(key) is None else _cell(each[key]) for key in header] for n, each in records.items()}
    return [(0, header), *cells.items()]


def _only(labels: Sequence[str], path: Path, line: int) -> str:
    if len(labels) > 1:
        raise InputError(f"{path}, line {line} gives one image the labels {some(labels)}. A model here predicts one.")
    return labels[0] if labels else ""


def _lines(text: str, delimiter: str) -> Iterator[Line]:
    reader = csv.reader(StringIO(text), delimiter=delimiter, skipinitialspace=True)
    return ((reader.line_num, cells) for row in reader if any(cells := [*map(_cell, row)]))


def _first_line(lines: Sequence[Line]) -> int | None:
    """Return the number of the header's line, or of the first image's where there is no header."""
    for place, (number, cells) in enumerate(lines):
        if sum(map(bool, cells)) < 2:
            continue
        if any(map(_names_an_image, cells)):
            number_above, above = lines[place - 1] if place else (0, [])
            return number_above if len(above) == len(cells) and sum(map(bool, above)) >= 2 else number
        if _column(cells, PATHS) is not None:
            return number
    return None


def _csv_lines(path: Path) -> list[Line]:
    """Read it from its first line on, with the delimiter that shows a table soonest."""
    text = read_text(path)
    with blame(f"cannot read {path}", csv.Error):
        starts = {x: n for x in DELIMITERS if (n := _first_line([*islice(_lines(text, x), LINES_ABOVE_HEADER)]))}
        if not starts:
            raise NoLabelsError(f"{path} needs a header such as `path,label`, and then a line for each image.")
        delimiter = min(starts, key=starts.__getitem__)
        return [(number, cells) for number, cells in _lines(text, delimiter) if number >= starts[delimiter]]


def _path_column(header: Sequence[str], body: Sequence[Line], path: Path) -> int:
    named = _column(header, PATHS)
    found = [n for n in range(len(header)) if any(_names_an_image(cells[n]) for _, cells in body[:LINES_ABOVE_HEADER])]
    if named is None and not found:
        raise NoLabelsError(f"{path} needs a column `path`, but has {some(header, 10) or 'none'}.")
    return found[0] if named is None or (found and named not in found) else named


def _whole_number(label: str) -> str:
    """pandas and spreadsheets write 7 as 7.0, 7,00 or 7.0E+00. A label such as 007 stays as it is."""
    return label if not label or (label.isdecimal() and label.isascii()) else f"{float(label.replace(',', '.')):.15g}"


def _labels(header: Sequence[str], body: Sequence[Line], others: Sequence[int], path: Path) -> tuple[list[str], bool]:
    """Take the column that is named as labels are, or one of 0 and 1 for each class, or guess the only one left."""
    named = _column(header, LABELS)
    binary = [n for n in others if all(cells[n] in ("", "0", "1", "0.0", "1.0") for _, cells in body)]
    if path.name == "_classes.csv" or (named is None and len(others) > 1 and binary == others):
        classes = [n for n in binary if header[n] != "Unlabeled"]  # Roboflow's name for no class
        marked = ((number, [header[n] for n in classes if cells[n].startswith("1")]) for number, cells in body)
        return [_only(names, path, number) for number, names in marked], False
    is_guess = named is None
    if is_guess and len(others) == 1 and _column([header[others[0]]], NO_LABELS) is None:
        named = others[0]
    if named is None:
        raise NoLabelsError(f"{path} needs a column `label`, but has {some(header, 10)}.")
    labels = ["" if cells[named] in MISSING else cells[named] for _, cells in body]
    if all(re.fullmatch(r"(\d+([.,]0+)?|\d(\.\d+)?[eE]\+?0\d)?", label) for label in labels):
        labels = [*map(_whole_number, labels)]
    return labels, is_guess


def read_table(path: Path) -> Table:
    """Read a CSV, TSV or JSON Lines file. Without a header, paths come first and labels second."""
    (number, header), *body = _json_lines(path) if path.suffix.lower() == ".jsonl" else _csv_lines(path)
    if lacks_header := any(map(_names_an_image, header)):
        body, names = [(number, header), *body], ["path", "label"][:: 1 if _names_an_image(header[0]) else -1]
        header = names + ["split" if split_named_in(cell) else "" for cell in header[2:]]
    for number, cells in body:
        if any(cells[len(header) :]):
            raise InputError(f"{path}, line {number} has more cells than the header. Quote names that have a comma.")
    body = [(number, cells + [""] * (len(header) - len(cells))) for number, cells in body if cells != header]
    place, split = _path_column(header, body, path), _column(header, SPLITS)
    if split is not None and _column(header, ["split"]) is None and not any(split_named_in(x[split]) for _, x in body):
        split = None  # such as a column `dataset` that names the images' source
    others = [n for n, name in enumerate(header) if name and n not in (place, split)]
    rows, (labels, is_guess) = [], _labels(header, body, others, path)
    for (number, cells), label in zip(body, labels, strict=True):
        its_split = None if split is None else split_named_in(cells[split])
        if split is not None and not its_split:
            raise InputError(f"{path}, line {number}: {header[split]} must be train or test, not {cells[split]!r}.")
        rows.append(Row(number, cells[place], label, its_split))
    return Table(path, rows, header, is_guess or lacks_header)
