"""Mamba's selective scan, its convolution and the mean of its decays, on whichever back end suits the device."""

from cl_lightning.vim.scan.ops import causal_conv, mean_decay, selective_scan

__all__ = ["causal_conv", "mean_decay", "selective_scan"]
