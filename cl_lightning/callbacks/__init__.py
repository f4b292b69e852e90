"""One callback for each continual-learning mechanism. Configs name them from here."""

from cl_lightning.callbacks.centre_loss import CentreLoss
from cl_lightning.callbacks.gaussian_replay import GaussianReplay
from cl_lightning.callbacks.gfm_fusion import GfmFusion
from cl_lightning.callbacks.hard_pairs import HardPairs
from cl_lightning.callbacks.hlm import Hlm
from cl_lightning.callbacks.prior_correction import PriorCorrection
from cl_lightning.callbacks.rapf_fusion import RapfFusion
from cl_lightning.callbacks.sparse_loss import SparseLoss

__all__ = [
    "CentreLoss",
    "GaussianReplay",
    "GfmFusion",
    "HardPairs",
    "Hlm",
    "PriorCorrection",
    "RapfFusion",
    "SparseLoss",
]
