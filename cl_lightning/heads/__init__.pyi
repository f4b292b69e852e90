from .deep import DeepHead as DeepHead
from .head import Head as Head
from .head import Task as Task
from .ranpac import RanPac as RanPac
from .simplecil import SimpleCil as SimpleCil
from .text_cosine import TextCosine as TextCosine
