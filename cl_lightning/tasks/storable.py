"""What a checkpoint may hold, so that it loads without running code."""

from collections import OrderedDict

from torch import Tensor

from cl_lightning.errors import InputError

PLAIN = (type(None), bool, int, float, str, bytes)


def demand_storable(value: object, name: str) -> None:
    """Refuse all but tensors and builtins. Their subclasses, such as NumPy's floats, would not load either."""
    if isinstance(value, dict) and type(value) in (dict, OrderedDict):
        for key, each in value.items():
            demand_storable((key, each), f"{name}.{key}")
    elif isinstance(value, list | tuple | set) and type(value) in (list, tuple, set):
        for each in value:
            demand_storable(each, name)
    elif not isinstance(value, Tensor) and type(value) not in PLAIN:
        raise InputError(
            f"{name} holds a {type(value).__name__}, but a checkpoint takes tensors and builtins only. "
            "Of a network, keep its state_dict()."
        )
