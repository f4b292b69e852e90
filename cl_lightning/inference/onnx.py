"""A model on frozen encoders as one ONNX graph, from pixels to probabilities."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from cl_lightning.data.pipeline import PROBABILITIES
from cl_lightning.encoders.settings import in_float32
from cl_lightning.encoders.tower import Tower
from cl_lightning.inference.stored import FORMAT_VERSION, StoredModel
from cl_lightning.utils.errors import InputError, blame

GRAPH = "model.onnx"
TOLERANCE = 1e-3  # of a probability
log = logging.getLogger(__name__)


class _Graph(nn.Module):
    def __init__(self, classifier: Any) -> None:
        super().__init__()
        self.probabilities, self.is_single = classifier.probabilities, isinstance(classifier.tower, Tower)
        self.networks = nn.ModuleList(part.network for part in classifier.tower.parts)
        self.head = getattr(classifier, "head", None)

    def forward(self, pixels: tuple[Tensor, ...]) -> Tensor:
        return self.probabilities(pixels[0] if self.is_single else pixels)


def _test_pictures(tower: Tower) -> Tensor:
    """Three smooth random pictures, on which a model is seldom sure."""
    seeds = np.random.default_rng(0).integers(256, size=(3, 6, 6, 3), dtype=np.uint8)
    pictures = [np.asarray(tower.resize(Image.fromarray(seed))) for seed in seeds]
    return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2).contiguous()


@torch.no_grad()
def write_onnx(stored: StoredModel, folder: Path) -> None:
    """Write the graph in float32, for any number of images, and check it against PyTorch with onnxruntime."""
    if "encoder" not in stored.description:
        raise InputError(f"ONNX has no selective scan, so the Vim in {stored.path} exports as safetensors only.")
    with blame("ONNX needs `pip install 'cl-lightning[onnx]'`", ImportError):
        import onnxruntime
        import onnxscript  # noqa: F401
    classifier = stored.with_encoder(in_float32).classifier(torch.device("cpu"))
    towers = {f"_{index + 1}" if index else "": part for index, part in enumerate(classifier.tower.parts)}
    inputs = {f"pixels{suffix}": _test_pictures(part) for suffix, part in towers.items()}
    graph, pixels = _Graph(classifier).eval(), tuple(inputs.values())
    expected = graph(pixels).numpy()
    log.info("Tracing the model, which takes up to a minute.")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # its notes are about operators that are not in the graph
    with (
        warnings.catch_warnings(action="ignore"),
        blame("ONNX cannot express this model", torch.onnx.OnnxExporterError),
    ):
        program = torch.onnx.export(
            graph,
            (tuple(each[:2] for each in pixels),),
            input_names=list(inputs),
            output_names=[PROBABILITIES],
            dynamic_shapes=[tuple({0: "images"} for _ in pixels)],
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    notes = {"format_version": FORMAT_VERSION, "classes": stored.description["classes"]}
    notes |= {f"preprocessing{suffix}": part.describe_resize() for suffix, part in towers.items()}
    program.model.metadata_props.update({key: json.dumps(value) for key, value in notes.items()})
    program.save(folder / GRAPH)
    session = onnxruntime.InferenceSession(folder / GRAPH, providers=["CPUExecutionProvider"])
    gap = np.abs(session.run(None, {name: each.numpy() for name, each in inputs.items()})[0] - expected).max()
    if not gap < TOLERANCE:
        raise InputError(f"onnxruntime's probabilities differ from PyTorch's by {gap:.1e}, so nothing is exported.")
    log.info("onnxruntime's probabilities are within %.1e of PyTorch's, on three test pictures.", gap)
