"""A CLIP model as one ONNX graph, from pixels to probabilities."""

import json
import logging
import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from cl_lightning.clip.classifier import ClipClassifier
from cl_lightning.data.framing import MOST_STRETCH, PADDING
from cl_lightning.data.pipeline import PROBABILITIES
from cl_lightning.inference.stored import FORMAT_VERSION, StoredModel
from cl_lightning.utils.errors import InputError, blame

GRAPH = "model.onnx"
TOLERANCE = 1e-3  # of a probability
log = logging.getLogger(__name__)


class _Graph(nn.Module):
    def __init__(self, classifier: ClipClassifier) -> None:
        super().__init__()
        self.classifier, self.visual = classifier, classifier.tower.visual

    def forward(self, pixels: Tensor) -> Tensor:
        return self.classifier.probabilities(pixels)


def _test_pictures(classifier: ClipClassifier) -> Tensor:
    """Three smooth random pictures, on which a model is seldom sure."""
    seeds = np.random.default_rng(0).integers(256, size=(3, 6, 6, 3), dtype=np.uint8)
    pictures = [np.asarray(classifier.tower.resize(Image.fromarray(seed))) for seed in seeds]
    return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2).contiguous()


@torch.no_grad()
def write_onnx(stored: StoredModel, folder: Path) -> None:
    """Write the graph in float32, for any number of images, and check it against PyTorch with onnxruntime."""
    if stored.description["backbone"] != "clip":
        raise InputError(f"ONNX has no selective scan, so the Vim in {stored.path} exports as safetensors only.")
    with blame("ONNX needs `pip install 'cl-lightning[onnx]'`", ImportError):
        import onnxruntime
        import onnxscript  # noqa: F401
    classifier = stored.with_encoder(precision="float32").classifier(torch.device("cpu"))
    graph, pixels = _Graph(classifier).eval(), _test_pictures(classifier)
    log.info("Tracing the model, which takes up to a minute.")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # its notes are about operators that are not in the graph
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            graph,
            (pixels[:2],),
            input_names=["pixels"],
            output_names=[PROBABILITIES],
            dynamic_shapes=[{0: "images"}],
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    cut = {key: classifier.tower.preprocessing[key] for key in ("size", "interpolation", "resize_mode")}
    if classifier.tower.framing == "whole":
        cut |= {"interpolation": "bicubic", "resize_mode": "whole", "most_stretch": MOST_STRETCH, "padding": PADDING}
    notes = {"format_version": FORMAT_VERSION, "classes": stored.description["classes"], "preprocessing": cut}
    program.model.metadata_props.update({key: json.dumps(value) for key, value in notes.items()})
    program.save(folder / GRAPH)
    session = onnxruntime.InferenceSession(folder / GRAPH, providers=["CPUExecutionProvider"])
    gap = np.abs(session.run(None, {"pixels": pixels.numpy()})[0] - graph(pixels).numpy()).max()
    if not gap < TOLERANCE:
        raise InputError(f"onnxruntime's probabilities differ from PyTorch's by {gap:.1e}, so nothing is exported.")
    log.info("onnxruntime's probabilities are within %.1e of PyTorch's, on three test pictures.", gap)
