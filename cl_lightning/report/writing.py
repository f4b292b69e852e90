"""What `report` does."""

import re
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name

from cl_lightning.report.finding import find_runs
from cl_lightning.report.groups import group
from cl_lightning.report.tables import LEGEND, as_text
from cl_lightning.utils.errors import InputError, blame
from cl_lightning.utils.files import replacing

FORMATS = {".html": "page:as_html", ".md": "tables:as_markdown", ".csv": "tables:as_csv", ".tex": "tables:as_latex"}
OWN_TEXT = {  # how a report starts and ends, in any release
    ".html": r"<!doctype html>.*<title>cl-lightning report</title>.*</html>",
    ".md": rf"### 1\. .*{re.escape(LEGEND)}",
    ".csv": r"group,protocol,warning,runs,method,.*",
    ".tex": rf"\\begin\{{table\}}\s\\centering\s\\caption\{{1\. [^\n]*{LEGEND[:21]}.*\\end\{{table\}}",
}


def _refuse_foreign(out: Path) -> None:
    with blame(f"cannot write {out}", OSError):
        text = out.read_text("utf-8-sig", errors="replace").strip() if out.exists() else ""
    if text and not re.fullmatch(OWN_TEXT[out.suffix.lower()], text, re.DOTALL):
        raise InputError(f"{out} is there already, and is no report. Pass another --out, or delete it.")


def report(paths: Sequence[Path], outs: Sequence[Path] = ()) -> str:
    """Write each of `outs` in the format of its suffix, and return the tables as text."""
    if odd := [out for out in outs if out.suffix.lower() not in FORMATS]:
        raise InputError(f"--out {odd[0]} must end in one of {', '.join(FORMATS)}.")
    outs = [out.expanduser() for out in outs]
    for out in outs:
        _refuse_foreign(out)
    groups = group(find_runs(paths))
    for out in outs:
        with blame(f"cannot write {out}", OSError):
            out.parent.mkdir(parents=True, exist_ok=True)
            with replacing(out) as partial:
                partial.write_text(resolve_name(f"{__package__}.{FORMATS[out.suffix.lower()]}")(groups), "utf-8")
    return as_text(groups)
