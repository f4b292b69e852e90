"""Names a run's method, by the mechanisms that it had."""

from cl_lightning.runs.config import Settings, flatten
from cl_lightning.runs.formats import Results

HDSD = {"GaussianReplay": "replay", "GfmFusion": "GFM", "Hlm": "HLM"}
HDSD |= {"SparseLoss": "sparse loss", "CentreLoss": "centre loss"}
RAPF = {"GaussianReplay": "replay", "RapfFusion": "fusion", "HardPairs": "hard pairs"}
TITLES = {"Er": "ER", "Lucir": "LUCIR", "XDer": "X-DER", "Ewc": "EWC", "Si": "SI", "Mas": "MAS", "LwfAbc": "LwF-ABC"}
TITLES |= {"InfSsm": "Inf-SSM", "DeepHead": "Deep head"}
AIDS = ("PriorCorrection", "BestEpoch", "Snapshot")  # which make no other method of a run


def method_of(settings: Settings, results: Results) -> str:
    """Return a name such as `HDSD without GFM`, or `X-DER + Inf-SSM`. Users' mechanisms go by their class's path."""
    kinds = {}
    for each in filter(None, settings.get("mechanisms", {}).values()):
        path = str(each["class_path"])
        kinds[path.rpartition(".")[2] if path.startswith("cl_lightning.") else path] = each.get("init_args", {})
    titles = TITLES | ({"InfSsm": "Inf-SSM+"} if kinds.get("InfSsm", {}).get("b_weight") else {})
    if results["provenance"].get("inner_tokens") == []:
        titles["DeepHead"] += " without inner tokens"
    title, parts = ("RAPF", RAPF) if kinds.keys() & (RAPF.keys() - HDSD.keys()) else ("HDSD", HDSD)
    names = [title for kind, title in titles.items() if kind in kinds]
    names += sorted(kinds.keys() - {*titles, *parts, *AIDS})
    if kinds.keys() & parts.keys():
        absent = ", ".join(name for kind, name in parts.items() if kind not in kinds)
        names.insert(0, f"{title} without {absent}" if absent else title)
    is_frozen = not any(flatten(settings).get("model.alphas", [1, 1])[1:])
    return " + ".join(names) or ("Zero-shot" if is_frozen else "Seq")
