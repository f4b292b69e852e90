from .base import EncoderModule as EncoderModule
from .module import FrozenModule as FrozenModule
