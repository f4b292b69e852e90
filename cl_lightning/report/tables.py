"""A report as text, Markdown, LaTeX or CSV."""

import csv
import io
from collections.abc import Callable, Sequence

from tabulate import LATEX_ESCAPE_RULES, tabulate

from cl_lightning.report.groups import Group, Row
from cl_lightning.tasks.scores import NAMES
from cl_lightning.utils.escaping import for_csv, for_markdown, printable

LEGEND = "Scores are in percent, as mean ± standard deviation over the seeds."
LATEX = LATEX_ESCAPE_RULES | {"±": r"$\pm$", "×": r"$\times$", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}


def _paper(row: Row, key: str) -> float | None:
    return row.paper.scores.get(key) if row.paper else None


def cells(group: Group) -> list[list[str]]:
    """Return the headers and the rows, with the scores that the backbone's paper reports."""
    rows, coverage = group.rows, group.protocol.coverage
    columns = [
        ["Runs", *(row.name for row in rows)],
        ["Method", *(row.method for row in rows)],
        ["Seeds", *(str(len(row.runs)) for row in rows)],
    ]
    keys = rows[0].runs[0].headline_scores
    if any(row.is_joint and {*row.bounds}.isdisjoint(keys) for row in rows):
        keys = [*keys, "last"]
    for key in keys:
        title = f"{NAMES[key]} on {coverage.of_classes}" if group.is_partial and key != "fm" else NAMES[key]
        columns.append([title, *(str(row.score(key) or "-") for row in rows)])
        if any(figures := [_paper(row, key) for row in rows]):
            columns.append(["Paper", *(f"{figure:.2f}" if figure else "" for figure in figures)])
    if coverage.is_few and coverage.images:
        ends = ("{:.0f} to {:.0f}".format(*row.interval) if row.interval else "-" for row in rows)
        columns.append(["Last's 95 % interval", *ends])
    if any(row.runs[0].exemplars for row in rows):
        columns.append(["Exemplars", *(f"{row.runs[0].exemplars:,}" for row in rows)])
    return [[*line] for line in zip(*columns, strict=True)]


def _table(group: Group, style: str, escape: Callable[[str], str]) -> str:
    headers, *rows = [[escape(cell) for cell in line] for line in cells(group)]
    sides = ["left"] * 2 + ["right"] * (len(headers) - 2)
    return tabulate(rows, headers, style, disable_numparse=True, colalign=sides)


def as_text(groups: Sequence[Group]) -> str:
    parts = [
        "\n".join([printable(group.title), _table(group, "simple", printable), *map(printable, group.notes)])
        for group in groups
    ]
    return "\n\n".join([*parts, LEGEND]) + "\n"


def as_markdown(groups: Sequence[Group]) -> str:
    parts = []
    for group in groups:
        parts += [f"### {for_markdown(group.title)}", _table(group, "pipe", for_markdown)]
        parts += map(for_markdown, group.notes)
    return "\n\n".join([*parts, LEGEND]) + "\n"


def as_latex(groups: Sequence[Group]) -> str:
    def escape(text: str) -> str:
        return printable(text).translate(str.maketrans(LATEX))

    tables = []
    for group in groups:
        caption = escape(" ".join([f"{group.title}.", LEGEND, *group.notes]))
        body = _table(group, "latex_raw", escape)
        tables.append(f"\\begin{{table}}\n\\centering\n\\caption{{{caption}}}\n{body}\n\\end{{table}}\n")
    return "\n".join(tables)


def as_csv(groups: Sequence[Group]) -> str:
    """One line a row, with all scores as plain numbers."""
    lines = []
    for group in groups:
        for row in group.rows:
            texts = {"protocol": group.title.partition(". ")[2], "warning": group.warning}
            texts |= {"runs": row.name, "method": row.method, "seeds": " ".join(str(run.seed) for run in row.runs)}
            line: dict[str, object] = {"group": group.number} | {key: for_csv(text) for key, text in texts.items()}
            for key in NAMES:
                mean, sd = row.score(key) or (None, None)
                line |= {key: mean, f"{key}_sd": sd, f"{key}_paper": _paper(row, key)}
            line |= {"exemplars": row.runs[0].exemplars, **group.protocol.coverage._asdict()}
            low, high = row.interval or (None, None)
            lines.append(line | {"last_low": low, "last_high": high, "departures": for_csv(row.departures)})
    writer = csv.DictWriter(text := io.StringIO(), lines[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(lines)
    return text.getvalue()
