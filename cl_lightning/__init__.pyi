from .inference.model import fit as fit
from .inference.model import load as load
from .utils.errors import InputError as InputError
