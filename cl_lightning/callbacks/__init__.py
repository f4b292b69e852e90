"""One callback for each continual-learning mechanism. Configs name them from here."""

from cl_lightning.callbacks.clip.centre_loss import CentreLoss
from cl_lightning.callbacks.clip.gaussian_replay import GaussianReplay
from cl_lightning.callbacks.clip.gfm_fusion import GfmFusion
from cl_lightning.callbacks.clip.hard_pairs import HardPairs
from cl_lightning.callbacks.clip.hlm import Hlm
from cl_lightning.callbacks.clip.prior_correction import PriorCorrection
from cl_lightning.callbacks.clip.rapf_fusion import RapfFusion
from cl_lightning.callbacks.clip.sparse_loss import SparseLoss
from cl_lightning.callbacks.finetune.best_epoch import BestEpoch
from cl_lightning.callbacks.finetune.er import Er
from cl_lightning.callbacks.finetune.ewc import Ewc
from cl_lightning.callbacks.finetune.lucir import Lucir
from cl_lightning.callbacks.finetune.mas import Mas
from cl_lightning.callbacks.finetune.si import Si
from cl_lightning.callbacks.finetune.snapshot import Snapshot
from cl_lightning.callbacks.finetune.xder import XDer
from cl_lightning.callbacks.vim.inf_ssm import InfSsm
from cl_lightning.callbacks.vim.lwf_abc import LwfAbc

__all__ = [
    "BestEpoch",
    "CentreLoss",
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
