"""Names a run's method, from the titles that its head and mechanisms declare. It imports nothing slow."""

from collections.abc import Sequence

# The methods that consist of several mechanisms, so that an ablation is named by what it lacks.
HDSD = ("replay", "GFM", "HLM", "sparse loss", "centre loss")
RAPF = ("replay", "fusion", "hard pairs")


def method_title(titles: Sequence[str]) -> str:
    """The order of `titles` does not matter. Plug-ins come after their baselines, and class paths last.

    >>> method_title(["replay", "HLM", "centre loss"]), method_title(["Inf-SSM", "X-DER"]), method_title([])
    ('HDSD without GFM, sparse loss', 'X-DER + Inf-SSM', 'Seq')
    """
    name, parts = ("RAPF", RAPF) if {*titles} & {*RAPF} - {*HDSD} else ("HDSD", HDSD)
    names = sorted({*titles} - {*parts}, key=lambda title: ("." in title, title.startswith("Inf-SSM"), title))
    if {*titles} & {*parts}:
        absent = ", ".join(part for part in parts if part not in titles)
        names.insert(0, f"{name} without {absent}" if absent else name)
    return " + ".join(names) or "Seq"
