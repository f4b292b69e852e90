"""Turns jsonargparse's errors into one line that names the setting, its file and the nearest match.

It has no public interface for that, so this file reads its messages and its actions. tests/runs/test_bad_input.py fails
when they change.
"""

import argparse
import inspect
import re
from collections.abc import Container, Iterator
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, get_args

from cl_lightning.runs.config import Settings, flatten
from cl_lightning.utils.classes import find_class
from cl_lightning.utils.errors import InputError

UNKNOWN = (
    r"(?:unrecognized arguments|ambiguous option): --([\w.-]+)",
    r"Option '(.*)' is not accepted",
    r"Group '(.*)' does not accept option '(.*)'",
)
SCAFFOLDING = "Parser key|Does not validate|Subtypes:|Errors:|Problem with given|Given value|.*'NoneType'"


def _own_classes(parameter: inspect.Parameter) -> list[type]:
    kinds = (parameter.annotation, *get_args(parameter.annotation))
    return [each for each in kinds if inspect.isclass(each) and each.__module__.startswith("cl_lightning.")]


def check_stored(settings: Any, is_class: bool = False) -> None:
    """Keep a checkpoint's settings from choosing what the parser imports or reads.

    It takes text in place of a class for an import path or a file, and a key with dots for nested ones.
    """
    if isinstance(settings, list):
        for each in settings:
            check_stored(each, is_class)
    elif isinstance(settings, dict) and (is_class or "class_path" in settings):
        arguments = settings.get("init_args") or {}
        if odd := [key for key in (*settings, *arguments) if not str(key).isidentifier()]:
            raise InputError(f"The checkpoint has the setting {odd[0]!r}, which no run writes.")
        kind = find_class(str(settings["class_path"]), object) if "class_path" in settings else None
        classes = {key[1:] for key, each in _parameters_below("", kind) if _own_classes(each)} if kind else set()
        for key, value in (settings | arguments).items():
            check_stored(value, key in classes or (not kind and key in ("encoders", "init_args")))
    elif isinstance(settings, dict):
        check_stored(list(settings.values()))
    elif is_class and settings is not None:
        raise InputError(f"The checkpoint has {settings!r} in place of a class's settings.")


def _parameters_below(key: str, kind: Any) -> Iterator[tuple[str, inspect.Parameter]]:
    """Yield the flags of a class's arguments, and of those that are classes of this package in turn."""
    for name, parameter in inspect.signature(kind).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:  # which it passes on to its base class
            own = inspect.signature(kind).parameters
            yield from (each for each in _parameters_below(key, kind.__base__) if each[1].name not in own)
            continue
        yield f"{key}.{name}", parameter
        for each in _own_classes(parameter):
            yield from _parameters_below(f"{key}.{name}", each)


def _parameters(settings: Settings) -> dict[str, inspect.Parameter]:
    """Return the arguments of the classes that `settings` name, by their flags."""
    found: dict[str, inspect.Parameter] = {}
    for key, path in flatten(settings).items():
        with suppress(ImportError, AttributeError, ValueError, TypeError):
            if key.endswith(".class_path"):
                found.update(_parameters_below(key.removesuffix(".class_path"), resolve_name(path)))
    return found


def tidy_help(parser: Any, hidden: Container[str]) -> None:
    """Hide some settings, and start with the data in place of the Trainer."""
    for action in parser._actions:
        if action.dest in hidden:
            action.help = argparse.SUPPRESS
    parser._action_groups.reverse()


def _known_keys(settings: Settings, parser: Any) -> set[str]:
    flags = (flag for action in parser._actions for flag in action.option_strings)
    keys = {flag.removeprefix("--") for flag in flags if not flag.endswith(("+", ".help"))}
    return {*keys, "extends", *_parameters(settings)}


def refuse_nulls(settings: Settings) -> None:
    """jsonargparse lets null through for a setting whose type is one plain class, such as a number."""
    values = flatten(settings)
    for key, parameter in _parameters(settings).items():
        is_plain = inspect.isclass(parameter.annotation) and issubclass(parameter.annotation, str | int | float)
        if is_plain and parameter.default is not None and values.get(key, "") is None:
            raise InputError(f"bad setting {key}: it cannot be null.")


def defaults(settings: Settings) -> Settings:
    """Return the default arguments of the classes that `settings` name, by their flags, as a run would store them."""
    found = {key: each.default for key, each in _parameters(settings).items()}
    return {key: list(default) if isinstance(default, tuple) else default for key, default in found.items()}


def nearest(key: str, known: set[str]) -> str | None:
    """Prefer a like name in the same group, then the same name in another group, then a like group.

    >>> [nearest(key, {"data.increment", "model.lr"}) for key in ("data.incremnt", "lr", "modle.lr", "data.x")]
    ['data.increment', 'model.lr', 'model.lr', None]
    """
    group, _, name = key.rpartition(".")
    siblings = {each.rpartition(".")[2]: each for each in known if each.rpartition(".")[0] == group}
    found = [siblings[each] for each in get_close_matches(name, siblings)]
    found += get_close_matches(key, [each for each in known if each.rpartition(".")[2] == name], cutoff=0)
    found += sorted(each for sibling, each in siblings.items() if sibling.startswith(name))
    return next(iter(found), None)


def explain(message: str, settings: Settings, files: dict[str, Path], parser: Any) -> str:
    """`message` is a tree of every type that jsonargparse tried. `files` tells which config gave each key."""
    path = re.findall(r'Parser key "(.*)":', message)
    unknown = next(filter(None, (re.search(pattern, message) for pattern in UNKNOWN)), None)
    key = ".".join([*path, *(unknown.groups() if unknown else ())]).replace("init_args.", "")
    place = next((f" in {file}" for name, file in files.items() if name in (key, f"{key}.class_path")), "")
    if unknown:
        match = nearest(key, _known_keys(settings, parser) - {key})
        kind = flatten(settings).get(f"{key.rpartition('.')[0]}.class_path")
        start = f"{kind.rpartition('.')[2]} has" if kind else "There is"
        hint = " Put base/frozen.yaml before it." if key == "model.head" else f" Did you mean {match}?" if match else ""
        return f"{start} no setting {key}{place and f', which is{place}'}.{hint}"
    lines = (line.lstrip(" -") for line in message.splitlines())
    causes = "; ".join(dict.fromkeys(line for line in lines if not re.match(SCAFFOLDING, line)))
    if "No module" in causes:
        causes += ". Put that file beside the config that names it, or its folder on PYTHONPATH."
    return f"bad setting {key}{place}".strip() + f": {causes}"
