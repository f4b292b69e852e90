"""Predictions as CSV or JSON, a line at a time."""

import csv
import json
from collections.abc import Iterable
from typing import TextIO

from cl_lightning.inference.model import Prediction
from cl_lightning.utils.escaping import for_csv


def write_csv(predictions: Iterable[Prediction], out: TextIO) -> None:
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(Prediction._fields)
    for path, label, probability in predictions:
        writer.writerow([for_csv(path), for_csv(label), f"{probability:.6f}"])
        out.flush()


def write_json(predictions: Iterable[Prediction], out: TextIO) -> None:
    """Write one array, which is closed even if an error ends the predictions."""
    out.write("[")
    try:
        for index, prediction in enumerate(predictions):
            row = prediction._replace(probability=round(prediction.probability, 6))._asdict()
            out.write(f"{',' if index else ''}\n {json.dumps(row)}")
            out.flush()
    finally:
        out.write("\n]\n")


WRITERS = {"csv": write_csv, "json": write_json}
