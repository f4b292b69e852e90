"""Mamba's selective scan, and the mean of its decays, on whichever back end suits the device."""

from cl_lightning.vim.scan.ops import mean_decay, selective_scan

__all__ = ["mean_decay", "selective_scan"]
