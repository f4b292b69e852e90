"""The tables of docs/inf-ssm.md: each method's weight is chosen on validation images, and then it is tested.

python benchmarks/vim_study.py vim_micro_cifar100 [--root CIFAR100]
python benchmarks/vim_study.py vim_digits
"""

import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from jsonargparse import auto_cli
from studies import run
from tabulate import tabulate

from cl_lightning.report.groups import spread
from cl_lightning.vim.observability import DISTANCES

INF_SSM = "inf_ssm --mechanisms.inf_ssm.kind={} --mechanisms.inf_ssm.weight="
# A method's overlays and flags. Where they end in a weight, the power of ten that its search starts from.
METHODS = {
    "Seq": ("seq", None),
    **{f"Inf-SSM, {kind}": (INF_SSM.format(kind), 5) for kind in DISTANCES},
    "LwF-ABC": ("lwf_abc --mechanisms.lwf_abc.weight=", 3),
    "EWC": ("ewc --mechanisms.ewc.weight=", 2),
    "SI": ("si --mechanisms.si.weight=", -1),
    "MAS": ("mas --mechanisms.mas.weight=", -2),
    "ER": ("er", None),
    "ER + Inf-SSM": ("er inf_ssm", None),
    "LUCIR": ("lucir", None),
    "LUCIR + Inf-SSM": ("lucir inf_ssm", None),
    "X-DER": ("xder", None),
    "X-DER + Inf-SSM": ("xder inf_ssm", None),
}


def climb(score, start):
    """Step through the powers of ten while the score rises, and return the scores of all that were tried."""
    scores = {}
    while True:
        best = max(scores, key=scores.get, default=start)
        if not (untried := [power for power in (best, best + 1, best - 1) if power not in scores]):
            return scores
        scores[untried[0]] = score(untried[0])


def main(
    experiment: str,
    root: Path | None = None,
    out: Path = Path("runs/vim_study"),
    seeds: int = 3,
    baseline_seeds: int = 1,
    jobs: int = os.cpu_count(),
    only: str = "",
):
    """Print each method's test results, as mean ± standard deviation over the seeds.

    Args:
        seeds: Of Seq and the three distances. A search has seed 0.
        only: A regular expression that picks methods.
    """

    def fit(words, seed=0):
        return pool.submit(run, f"{experiment} {words}", seed, root, out)

    def study(name):
        (words, start), row = METHODS[name], {"Method": name, "Weight": "", "Validation AA": ""}
        if start is not None:
            scores = climb(lambda power: fit(f"validation {words}1e{power}").result()["aa"], start)
            row["Weight"] = f"1e{max(scores, key=scores.get)}"
            row["Validation AA"] = ", ".join(f"1e{power}: {aa:.1f}" for power, aa in sorted(scores.items()))
        count = seeds if name.startswith(("Seq", "Inf-SSM")) else baseline_seeds
        runs = [each.result() for each in [fit(words + row["Weight"], seed) for seed in range(count)]]
        scores = {key.upper(): str(spread(each[key] for each in runs)) for key in ("aa", "aia", "fm")}
        return row | scores | {"Exemplars": runs[0]["provenance"]["exemplars"]}

    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool, ThreadPoolExecutor(jobs) as methods:
        rows = list(methods.map(study, [name for name in METHODS if re.search(only, name)]))
    print(tabulate(rows, "keys", tablefmt="github", disable_numparse=True))


if __name__ == "__main__":
    auto_cli(main)
