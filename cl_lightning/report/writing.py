"""What `report` does."""

from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name

from cl_lightning.errors import InputError, blame
from cl_lightning.files import replacing
from cl_lightning.report.finding import find_runs
from cl_lightning.report.groups import group
from cl_lightning.report.tables import as_text

FORMATS = {".html": "page:as_html", ".md": "tables:as_markdown", ".csv": "tables:as_csv", ".tex": "tables:as_latex"}


def report(paths: Sequence[Path], outs: Sequence[Path] = ()) -> str:
    """Write each of `outs` in the format of its suffix, and return the tables as text."""
    if odd := [out for out in outs if out.suffix.lower() not in FORMATS]:
        raise InputError(f"--out {odd[0]} must end in one of {', '.join(FORMATS)}.")
    groups = group(find_runs(paths))
    for out in map(Path.expanduser, outs):
        with blame(f"cannot write {out}", OSError):
            out.parent.mkdir(parents=True, exist_ok=True)
            with replacing(out) as partial:
                partial.write_text(resolve_name(f"{__package__}.{FORMATS[out.suffix.lower()]}")(groups), "utf-8")
    return as_text(groups)
