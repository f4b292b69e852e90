"""The pictures that TensorBoard and reports share."""

from collections.abc import Callable, Sequence
from io import BytesIO
from typing import Any

import numpy as np

Drawing = Callable[[Any], object]  # draws on Matplotlib's `Axes`
MOST_LABELLED = 12  # rows of a heat map whose cells show their numbers


def rendered(draw: Drawing, format: str = "png", inches: tuple[float, float] = (5.0, 4.0)) -> bytes:
    """Return the contents of a picture file."""
    from matplotlib.figure import Figure  # takes a while to import

    figure, file = Figure(inches, dpi=120), BytesIO()
    figure.subplots_adjust(0.14, 0.13, 0.96, 0.91)  # an automatic layout would draw everything twice
    draw(figure.subplots())
    figure.savefig(file, format=format, metadata={"Date": None} if format == "svg" else None)
    return file.getvalue()


def whole_ticks(*axes: Any) -> None:
    for axis in axes:
        axis.get_major_locator().set_params(integer=True)


def task_map(rows: Sequence[Sequence[float | None]], top: float, decimals: int = 0, **labels: str) -> Drawing:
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
            axes.text(column + 1, row + 1, f"{value:.{decimals}f}", ha="center", va="center", size=7, color=colour)

    return draw


def accuracy_map(matrix: Sequence[Sequence[float | None]]) -> Drawing:
    return task_map(matrix, 100, title="Accuracy in percent", xlabel="On task", ylabel="After task")
