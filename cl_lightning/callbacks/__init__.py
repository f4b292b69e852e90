"""One callback for each continual-learning mechanism. Configs name them from here."""

from cl_lightning.callbacks.best_epoch import BestEpoch
from cl_lightning.callbacks.centre_loss import CentreLoss
from cl_lightning.callbacks.deep_head import DeepHead
from cl_lightning.callbacks.er import Er
from cl_lightning.callbacks.ewc import Ewc
from cl_lightning.callbacks.gaussian_replay import GaussianReplay
from cl_lightning.callbacks.gfm_fusion import GfmFusion
from cl_lightning.callbacks.hard_pairs import HardPairs
from cl_lightning.callbacks.hlm import Hlm
from cl_lightning.callbacks.inf_ssm import InfSsm
from cl_lightning.callbacks.lucir import Lucir
from cl_lightning.callbacks.lwf_abc import LwfAbc
from cl_lightning.callbacks.mas import Mas
from cl_lightning.callbacks.prior_correction import PriorCorrection
from cl_lightning.callbacks.rapf_fusion import RapfFusion
from cl_lightning.callbacks.si import Si
from cl_lightning.callbacks.snapshot import Snapshot
from cl_lightning.callbacks.sparse_loss import SparseLoss
from cl_lightning.callbacks.xder import XDer

__all__ = [
    "BestEpoch",
    "CentreLoss",
    "DeepHead",
    "Er",
    "Ewc",
    "GaussianReplay",
    "GfmFusion",
    "HardPairs",
    "Hlm",
    "InfSsm",
    "Lucir",
    "LwfAbc",
    "Mas",
    "PriorCorrection",
    "RapfFusion",
    "Si",
    "Snapshot",
    "SparseLoss",
    "XDer",
]
