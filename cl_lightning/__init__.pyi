from .errors import InputError as InputError
from .runs.model import load as load
