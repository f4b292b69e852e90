"""The tuned encoder against its own library, from image files to features. With --runtimes, against more peers.

python benchmarks/encoder.py FOLDER [--model NAME] [--image_size 224] [--images 96] [--device cuda] [--runtimes true]
"""

import copy
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
import torch.nn.functional as F
from common import hardware, race, seconds
from jsonargparse import auto_cli
from PIL import Image
from runtimes import onnxruntime_peers, openvino_peers
from tabulate import tabulate
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import Compose, Normalize, ToTensor

from cl_lightning.data.images import FileImage
from cl_lightning.encoders import Encoder
from cl_lightning.encoders.backends import HALF_TYPES, exact_backend


class Files(Dataset):
    def __init__(self, paths, preprocessing):
        self.paths = paths
        self.transform = Compose([preprocessing.crop, ToTensor(), Normalize(preprocessing.mean, preprocessing.std)])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


def library(encoder: Encoder) -> str:
    return "open_clip" if encoder.has_text else "timm"


def stock_network(encoder: Encoder) -> torch.nn.Module:
    return encoder.weights.load().visual if encoder.has_text else encoder.weights.load()


def loader(dataset: Dataset, batch: int, device: torch.device) -> DataLoader:
    """Load as the libraries' users do: in worker processes beside a GPU, in line on the CPU."""
    workers = torch.get_num_threads() if device.type == "cuda" else 0
    return DataLoader(dataset, batch, num_workers=workers, pin_memory=bool(workers), persistent_workers=bool(workers))


@torch.inference_mode()
def stock(visual, batches, device, autocast=False):
    dtype = next(visual.parameters()).dtype
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        return torch.cat([visual(batch.to(device, dtype, non_blocking=True)) for batch in batches]).float().cpu()


def best_runtimes(visual, files) -> dict:
    """Return each runtime at the settings under which it encoded the files soonest."""
    best = {}
    with tempfile.TemporaryDirectory() as folder:
        peers = openvino_peers(visual, files, (1, 4)) | onnxruntime_peers(visual, files, (1, 4), Path(folder))
        for name, settings in peers.items():
            runs = (make() for make in settings)
            best[name] = min(runs, key=lambda run: min(seconds(run) for _ in range(2)))
    return best


def from_files(
    encoder: Encoder,
    paths: list[Path],
    device: torch.device,
    rounds: int,
    runtimes: bool = False,
    others: dict | None = None,
) -> tuple[int, list[list]]:
    """Return the library's best batch size, and each contender's name, images a second, speed-up and two cosines."""
    visual, tower, theirs = stock_network(encoder).to(device), encoder.tower(device), library(encoder)
    all_bf16 = copy.deepcopy(visual).bfloat16()
    files, refs = Files(paths, tower.preprocessing), [FileImage(str(path)) for path in paths]

    has_half = exact_backend(device) in HALF_TYPES

    def tuned(tower):
        return torch.cat([batch.outputs["features"].cpu() for batch in tower.run_over(refs, tower)])

    # The library gets the batch size that suits it best. bfloat16 without hardware for it is too slow to try.
    sizes = (128, 256, 512) if device.type == "cuda" else (8, 16, 32)
    probe = partial(stock, visual, device=device, autocast=has_half)
    noise = {size: [torch.randn(size, 3, *tower.preprocessing.size, device=device)] for size in sizes}
    batch = min(sizes, key=lambda size: min(seconds(partial(probe, noise[size])) for _ in range(2)) / size)
    batches = loader(files, batch, device)
    contenders = {
        f"{theirs}, bf16 autocast": partial(stock, visual, batches, device, autocast=True),
        f"{theirs}, all bf16": partial(stock, all_bf16, batches, device),
        f"cl-lightning, {tower.backend}": partial(tuned, tower),
    }
    if tower.backend == "int8":
        exact_tower = encoder.weights.load_tower(exact_backend(device), device)
        contenders[f"cl-lightning, {exact_tower.backend}"] = partial(tuned, exact_tower)
    contenders |= {name: partial(tuned, other.tower(device)) for name, other in (others or {}).items()}
    contenders |= best_runtimes(visual, files) if runtimes else {}
    if not has_half:  # no hardware for bfloat16, so float32 is what the library's users run
        contenders[f"{theirs}, float32"] = partial(stock, visual, batches, device)
        del contenders[f"{theirs}, all bf16"], contenders[f"{theirs}, bf16 autocast"]
    peer = f"{theirs}, bf16 autocast" if has_half else f"{theirs}, float32"
    exact = stock(visual, batches, device)
    cosines = {name: F.cosine_similarity(work(), exact) for name, work in contenders.items()}
    times = race(contenders, rounds)
    return batch, [
        [name, len(paths) / time, times[peer] / time, cosines[name].mean(), cosines[name].min()]
        for name, time in times.items()
    ]


def towers_alone(encoder: Encoder, batch: int, device: torch.device) -> list[list]:
    """Decoding limits a large GPU. Return each contender's name and images a second without it."""
    visual, tower, theirs = stock_network(encoder).to(device), encoder.tower(device), library(encoder)
    noise = [torch.randn(batch, 3, *tower.preprocessing.size, device=device)] * 10
    pixels = torch.randint(256, (batch, 3, *tower.preprocessing.size), dtype=torch.uint8, device=device)
    alone = {
        f"{theirs}, bf16 autocast": partial(stock, visual, noise, device, autocast=True),
        f"{theirs}, all bf16": partial(stock, copy.deepcopy(visual).bfloat16(), noise, device),
        "cl-lightning": lambda: torch.cat([tower(pixels)["features"] for _ in range(10)]).cpu(),
    }
    return [[name, 10 * batch / time] for name, time in race(alone, 5).items()]


def main(
    folder: Path,
    images: int = 96,
    device: str = "cpu",
    model: str = "ViT-B-16-quickgelu",
    pretrained: str | None = None,
    image_size: int | None = None,
    rounds: int = 3,
    runtimes: bool = False,
    merging: tuple[tuple[int, int | None], ...] = (),
):
    """Print images a second, and the cosine to the model's own library in float32.

    Args:
        merging: Further contenders, as pairs of `image_size` and `merge_from`, such as '[[224, 8], [182, null]]'.
    """
    device, encoder = torch.device(device), Encoder(model, pretrained, image_size)
    theirs = library(encoder)
    found = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    paths = found[:: max(len(found) // images, 1)][:images]
    others = {
        f"cl-lightning, {size} pixels, merged from {first}": Encoder(model, pretrained, size, merge_from=first)
        for size, first in merging
    }
    batch, rows = from_files(encoder, paths, device, rounds, runtimes, others)
    release = version("timm" if theirs == "timm" else "open_clip_torch")
    print(f"{hardware(device)}, {theirs} {release} at batch {batch}, {len(paths)} images")
    peer = f"{theirs}, bf16 autocast" if exact_backend(device) in HALF_TYPES else f"{theirs}, float32"
    headers = ["From files", "Images/s", f"× {peer}", "Mean cosine", "Lowest cosine"]
    print(tabulate(rows, headers, floatfmt=("", ".1f", ".2f", ".5f", ".5f")))
    if device.type == "cuda":
        print(tabulate(towers_alone(encoder, batch, device), ["Tower", "Images/s"]))


if __name__ == "__main__":
    auto_cli(main)
