"""Teach an image classifier new classes without keeping old images."""

# The verbs import PyTorch only when they run, so that help and mistakes are answered at once.

import argparse
import inspect
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cl_lightning.errors import InputError
from cl_lightning.runs import config


def fit(configs: list[str], flags: list[str]) -> None:
    """Learn the tasks in order. The same command again resumes.

    Flags override any setting: --run_dir, --seed_everything, --data.root, --data.increment, --model.epochs,
    --mechanisms.NAME.KEY, --trainer.devices. With a config, --help lists them and --print_config shows their values.
    """
    settings = config.load(configs)
    from cl_lightning.runs import verbs

    verbs.fit(settings, "+".join(Path(name).stem for name in configs), flags)


def test(run: Path, flags: list[str]) -> None:
    """Score a finished run again. With --data.root, on other images of the same classes."""
    from cl_lightning.runs import verbs

    verbs.test(run, flags)


def encode(configs: list[str], out: Path, flags: list[str]) -> None:
    """Write a data set's CLIP features, to train from on any machine. It takes the flags of `fit`."""
    settings = config.load(configs)
    from cl_lightning.runs import verbs

    verbs.encode(settings, out.expanduser(), flags)


def configs() -> None:
    """List the bundled configs."""
    for name, summary in config.bundled().items():
        print(f"{name:30}{summary}")


VERBS: dict[str, Callable[..., None]] = {"fit": fit, "test": test, "encode": encode, "configs": configs}
ARGUMENTS: dict[str, tuple[list[str], dict[str, Any]]] = {  # by the name of a verb's parameter
    "configs": (
        ["--config", "-c"],
        {"dest": "configs", "action": "append", "required": True, "metavar": "NAME_OR_PATH",
         "help": "a bundled config or a YAML file; repeat it to add overlays"},
    ),
    "run": (["run"], {"type": Path, "help": "the run folder"}),
    "out": (["--out"], {"type": Path, "required": True, "metavar": "DIR", "help": "the folder to write"}),
}  # fmt: skip


def _parse(arguments: Sequence[str]) -> tuple[Callable[..., None], dict[str, Any]]:
    # With a config, help is passed on to the parser that knows all settings.
    is_help_ours = not any(argument.partition("=")[0] in ("--config", "-c") for argument in arguments)
    parser = argparse.ArgumentParser("cl-lightning", description=__doc__)
    subparsers = parser.add_subparsers(dest="verb", required=True)
    for name, verb in VERBS.items():
        text = inspect.getdoc(verb) or ""
        sub = subparsers.add_parser(
            name, help=text.splitlines()[0], description=text, add_help=is_help_ours, allow_abbrev=False
        )
        for names, options in (ARGUMENTS[key] for key in inspect.signature(verb).parameters if key in ARGUMENTS):
            sub.add_argument(*names, **options)
    known, flags = parser.parse_known_args(arguments)
    verb = VERBS[vars(known).pop("verb")]
    if "flags" in inspect.signature(verb).parameters:
        return verb, vars(known) | {"flags": flags}
    parser.parse_args(arguments)  # refuses any flags
    return verb, vars(known)


def main(arguments: Sequence[str] | None = None) -> None:
    verb, values = _parse(sys.argv[1:] if arguments is None else arguments)
    if logging.lastResort:  # which prints to standard error, unless the caller has set logging up
        logging.lastResort.setLevel(logging.INFO)
    logging.getLogger(__package__).setLevel(logging.INFO)
    try:
        verb(**values)
    except InputError as error:
        lines = str(error).split("\n")  # paths and class names must not steer the terminal
        text = "\n".join("".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines)
        sys.exit(f"cl-lightning: {text}")
    except KeyboardInterrupt:
        sys.exit("cl-lightning: interrupted. The same command goes on from here.")
