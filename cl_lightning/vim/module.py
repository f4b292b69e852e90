"""The Vim LightningModule."""

import logging
from pathlib import Path
from typing import Any

from jsonargparse.typing import PositiveInt
from torch import Tensor

from cl_lightning.data.framing import described
from cl_lightning.finetune import FineTuneModule
from cl_lightning.utils.errors import InputError
from cl_lightning.utils.files import file_sha256
from cl_lightning.vim import weights
from cl_lightning.vim.network import Output, Vim
from cl_lightning.vim.scan import back_ends

log = logging.getLogger(__name__)


class VimModule(FineTuneModule):
    """Fine-tunes all of a Vision Mamba on each task. The defaults are Vim-small, as Inf-SSM trains it on Caltech-256.

    Args:
        pretrained: `official` for the authors' tiny or small weights, a file in their layout,
            `hf-hub:OWNER/REPOSITORY/FILE`, or null to start from random weights. The head is always new.
        width: 192 for Vim-tiny, 384 for Vim-small.
        depth: Blocks.
        patch_size: The side of a token, in pixels.
        image_size: The side that images are cut to. Pretrained positions are resized to suit it.
        states: Of each channel's state-space system.
        scan: The selective scan's back end. With null, the one in $CL_LIGHTNING_SCAN, or else the first that works.
    """

    backbone = "vim"
    network: Vim

    def __init__(
        self,
        pretrained: str | None = "official",
        width: PositiveInt = 384,
        depth: PositiveInt = 24,
        patch_size: PositiveInt = 16,
        image_size: PositiveInt = 224,
        states: PositiveInt = 16,
        scan: back_ends.Name | None = None,
        **training: Any,
    ) -> None:
        super().__init__(image_size, **training)
        if image_size % patch_size:
            raise InputError(f"--model.image_size {image_size} is no multiple of --model.patch_size {patch_size}.")
        sizes = {"width": width, "depth": depth, "patch_size": patch_size, "image_size": image_size, "states": states}
        self.sizes = {name: int(size) for name, size in sizes.items()}
        self.source = None if pretrained is None else weights.source_of(pretrained, width)
        self.scan = scan
        self._hash: dict[str, str] = {}

    def build_network(self, classes: int) -> Vim:
        is_fit = self.trainer.state.fn == "fit"
        back_ends.choose(self.ranks.device, self.scan, training=is_fit)
        network = Vim(classes, **self.sizes)
        if is_fit and self.source and not self.parent:  # otherwise a checkpoint has every weight
            weights.load_weights(network, path := weights.find(self.source), with_head=False)
            self._hash = {"sha256": file_sha256(path)}
        return network

    def run_network(self, images: Tensor) -> Output:
        return self.network(images, keep_systems=self.training)

    def on_fit_start(self) -> None:
        super().on_fit_start()
        if not self.source and not self.parent:
            log.info("Vim starts from random weights, since model.pretrained is null.")

    def describe(self) -> dict[str, str]:
        model = "Vim, " + ", ".join(f"{name} {size}" for name, size in self.sizes.items())
        names = {"model": model, "pretrained": Path(self.source).name if self.source else "none"}
        return names | described(self.transform.framing) | self._hash
