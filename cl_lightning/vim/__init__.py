"""Vision Mamba: its network, its operations and its LightningModule."""

from cl_lightning.vim.module import VimModule
from cl_lightning.vim.network import Vim

__all__ = ["Vim", "VimModule"]
