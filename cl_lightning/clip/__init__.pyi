from .module import ClipEncoder as ClipEncoder
from .module import ClipModule as ClipModule
