"""Predictions as CSV or JSON, a line at a time."""

import csv
import json
import re
from collections.abc import Iterable
from typing import TextIO

from cl_lightning.errors import printable
from cl_lightning.runs.model import Prediction


def _cell(text: str) -> str:
    """Keep a name from steering a terminal, and from being a formula to a spreadsheet."""
    is_formula = re.match(r"\s*[=+@-]", text) and not re.fullmatch(r"[+-]\d+(\.\d+)?", text)
    return "'" * bool(is_formula) + printable(text)


def write_csv(predictions: Iterable[Prediction], out: TextIO) -> None:
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(Prediction._fields)
    for path, label, probability in predictions:
        writer.writerow([_cell(path), _cell(label), f"{probability:.6f}"])
        out.flush()


def write_json(predictions: Iterable[Prediction], out: TextIO) -> None:
    """Write one array, which is closed even if an error ends the predictions."""
    out.write("[")
    try:
        for index, prediction in enumerate(predictions):
            row = prediction._replace(probability=round(prediction.probability, 6))._asdict()
            out.write(f"{',' * bool(index)}\n {json.dumps(row)}")
            out.flush()
    finally:
        out.write("\n]\n")


WRITERS = {"csv": write_csv, "json": write_json}
