from .module import VimModule as VimModule
from .network import Vim as Vim
