"""A report as one HTML page, which needs no other file and runs no script."""

from base64 import b64encode
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, cycle
from typing import Any

import jinja2
import numpy as np
from tqdm import tqdm

from cl_lightning.report.groups import Group, Row, spread
from cl_lightning.report.tables import LEGEND, cells
from cl_lightning.utils.escaping import printable
from cl_lightning.utils.plots import Drawing, accuracy_map, rendered, whole_ticks

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c6d31")
MARKERS = {"o": "●", "s": "■", "^": "▲", "D": "◆", "v": "▼"}  # Matplotlib's names, and how the table shows them
DASHES = "╌╌"  # how the table shows a joint-training row's line


def _styled(group: Group) -> list[tuple[Row, str, str]]:
    return [*zip(group.rows, cycle(COLOURS), cycle(MARKERS), strict=False)]


def _draw_curves(group: Group, axes: Any) -> None:
    """The table is the legend, so no user's text gets into a picture."""
    seen = [*accumulate(group.protocol.task_sizes)]
    for row, colour, marker in _styled(group):
        points = (spread(after) or (None, None) for after in zip(*(run.curve for run in row.runs), strict=True))
        mean, sd = np.array([*points], dtype=float).T
        if row.is_joint:
            axes.plot(seen, mean.repeat(len(seen)), color=colour, linestyle="dashed")
        else:
            axes.plot(seen, mean, color=colour, marker=marker, markersize=4)
        axes.fill_between(seen, mean - sd, mean + sd, color=colour, alpha=0.2, linewidth=0)
    axes.set(title="Accuracy on all classes seen", xlabel="Classes seen", ylabel="Percent")
    axes.grid(alpha=0.3)
    whole_ticks(axes.xaxis)


def mean_matrix(row: Row) -> list[list[float | None]]:
    after_each = zip(*(run.matrix for run in row.runs), strict=True)
    return [[(found := spread(cell)) and found.mean for cell in zip(*after, strict=True)] for after in after_each]


def as_html(groups: Sequence[Group]) -> str:
    def picture(draw: Drawing) -> str:
        bar.update()
        return f"data:image/png;base64,{b64encode(rendered(draw)).decode()}"

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "printable": printable,
        "cells": cells,
        "keys": lambda group: [
            (colour, DASHES if row.is_joint else MARKERS[marker]) for row, colour, marker in _styled(group)
        ],
        "curves": lambda group: picture(partial(_draw_curves, group)),
        "matrix": lambda row: picture(accuracy_map(mean_matrix(row))),
    }
    count = len(groups) + sum(not row.is_joint for group in groups for row in group.rows)
    with tqdm(desc="Drawing", total=count, unit=" pictures", delay=2, leave=False) as bar:
        return environment.get_template("page.html").render(groups=groups, legend=LEGEND)
