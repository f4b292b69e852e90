"""The pictures that TensorBoard and reports share."""

from collections.abc import Callable, Sequence
from io import BytesIO
from typing import Any

import numpy as np

Drawing = Callable[[Any], object]  # draws on Matplotlib's `Axes`
MOST_LABELLED = 12  # rows of a heat map whose cells show their numbers


def rendered(draw: Drawing) -> bytes:
    """Return the contents of a PNG file."""
    from matplotlib.figure import Figure  # takes a while to import

    figure, file = Figure((4.2, 3.4), dpi=160), BytesIO()
    figure.subplots_adjust(0.16, 0.14, 0.95, 0.9)  # an automatic layout would draw everything twice
    draw(figure.subplots())
    figure.savefig(file, format="png")
    return file.getvalue()


def whole_ticks(*axes: Any) -> None:
    for axis in axes:
        axis.get_major_locator().set_params(integer=True)


def task_map(rows: Sequence[Sequence[float | None]], top: float, **labels: str) -> Drawing:
    """Draw a heat map from 0 to `top`, with a row and a column for each task. Short rows and None leave blanks."""
    count = len(rows)
    values = np.array([[*row, *[None] * (count - len(row))] for row in rows], dtype=float)

    def draw(axes: Any) -> None:
        edges = (0.5, count + 0.5)
        image = axes.imshow(values, "viridis", vmin=0, vmax=top, extent=(*edges, *edges[::-1]), interpolation="none")
        axes.figure.colorbar(image)
        axes.set(**labels)
        whole_ticks(axes.xaxis, axes.yaxis)
        for row, column in np.argwhere(np.isfinite(values)) if count <= MOST_LABELLED else ():
            value = values[row, column]
            colour = "black" if value > 0.6 * top else "white"
            axes.text(column + 1, row + 1, f"{value:.0f}", ha="center", va="center", size=7, color=colour)

    return draw


def accuracy_map(matrix: Sequence[Sequence[float | None]]) -> Drawing:
    return task_map(matrix, 100, title="Accuracy in percent", xlabel="On task", ylabel="After task")
