"""Finds the classes that a stored model names, without letting the file choose what is imported."""

import os
import sys
from importlib.machinery import PathFinder
from pkgutil import resolve_name
from typing import Any

from cl_lightning.utils.errors import InputError, blame


def find_class[Base](path: str, base: type[Base]) -> type[Base]:
    """Return a subclass of `base` from this package, a module that is imported already, or a folder on PYTHONPATH."""
    module, top = path.rpartition(".")[0], path.partition(".")[0]
    folders = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    if not (top == "cl_lightning" or module in sys.modules or PathFinder.find_spec(top, folders)):
        raise InputError(f"The model needs {path}. Put its file's folder on PYTHONPATH, or import it first.")
    with blame(f"cannot import {path}", ImportError, AttributeError, ValueError):
        found = resolve_name(":".join(path.rsplit(".", 1)))
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{path} is not a {base.__name__}.")
    return found


def title_of(part: Any) -> str:
    """Return the name in reports of a head or a mechanism: the `title` that its own class declares, else its path."""
    kind = type(part)
    title = vars(part).get("title", vars(kind).get("title"))
    return f"{kind.__module__}.{kind.__qualname__}" if title is None else title
