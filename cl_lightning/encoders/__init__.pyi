from .concatenation import Concatenation as Concatenation
from .encoder import Encoder as Encoder
