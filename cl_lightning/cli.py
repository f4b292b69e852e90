"""Teach an image classifier new classes without keeping old images."""

# The verbs import PyTorch only when they run, so that help and mistakes are answered at once.

import argparse
import atexit
import errno
import gc
import inspect
import io
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, cast

import cl_lightning
from cl_lightning.runs import config
from cl_lightning.utils.errors import InputError, suggest
from cl_lightning.utils.escaping import printable
from cl_lightning.utils.signals import ending_on_signals, fail, is_speaker


@contextmanager
def _importing() -> Iterator[None]:
    """The garbage collector would walk through the libraries' objects again and again, for seconds in all."""
    is_fresh = "torch" not in sys.modules
    gc.disable()
    try:
        yield
    finally:
        if is_fresh:
            gc.freeze()
            atexit.register(gc.unfreeze)  # or Triton reports its frozen objects as leaks
        gc.enable()


@_importing()
def _verbs() -> Any:
    return import_module("cl_lightning.runs.verbs")


@_importing()
def _load(model: Path, device: str | None, weights: list[Path]) -> Any:
    return cl_lightning.load(model, device, weights)


def fit(configs: list[str], weights: list[Path], flags: list[str]) -> None:
    """Learn the tasks in order. The same command again resumes.

    Flags override any setting: --run_dir, --seed_everything, --data.root, --data.increment, --model.epochs,
    --mechanisms.NAME.KEY, --trainer.devices. With a config, --help lists them and --print_config shows their values.
    """
    settings = config.load(configs)
    _verbs().fit(settings, config.run_name(configs), flags, weights)


def test(run: Path, weights: list[Path], flags: list[str]) -> None:
    """Score a finished run again. With --data.root, on other images of the same classes."""
    _verbs().test(run.expanduser(), flags, weights)


def predict(model: Path, paths: list[Path], top_k: int, format: str, device: str | None, weights: list[Path]) -> None:
    """Print the likeliest class of each image, in files and below folders."""
    predictions = _load(model, device, weights).stream(paths, top_k)
    from cl_lightning.inference.listing import WRITERS

    cast(Any, sys.stdout).reconfigure(encoding="utf-8")
    WRITERS[format](predictions, sys.stdout)


def learn(run: Path, folder: Path, run_dir: Path | None, weights: list[Path], flags: list[str]) -> None:
    """Add a folder's classes to a finished model, without its old images. It takes the flags of `fit`."""
    _verbs().learn(run.expanduser(), folder, run_dir, flags, weights)


def export(model: Path, out: Path, container: str, weights: list[Path]) -> None:
    """Write a small model for prediction."""
    _load(model, "cpu", weights).export(out, container)
    print(f"Exported to {out}")


def encode(configs: list[str], out: Path, weights: list[Path], flags: list[str]) -> None:
    """Write a data set's features, to train from on any machine. It takes the flags of `fit`."""
    settings = config.load(configs)
    _verbs().encode(settings, out.expanduser(), flags, weights)


def report(runs: list[Path], outs: list[Path]) -> None:
    """Compare finished runs: mean ± sd over seeds, beside the papers' figures."""
    from cl_lightning.report.writing import report

    text = report(runs, outs)
    print(text, *(f"Wrote {printable(str(out))}\n" for out in outs), sep="", end="")


def configs() -> None:
    """List the bundled configs."""
    for name, summary in config.bundled().items():
        print(f"{name:30}{summary}")


VERBS: dict[str, Callable[..., None]] = {
    verb.__name__: verb for verb in (fit, test, predict, learn, export, encode, report, configs)
}
ARGUMENTS: dict[str, tuple[list[str], dict[str, Any]]] = {  # by the name of a verb's parameter
    "configs": (
        ["--config", "-c"],
        {"dest": "configs", "action": "append", "required": True, "metavar": "NAME_OR_PATH",
         "help": "a bundled config or a YAML file; repeat it to add overlays"},
    ),
    "run": (["run"], {"type": Path, "help": "the run folder"}),
    "runs": (["runs"], {"type": Path, "nargs": "+", "metavar": "run", "help": "a run folder, or a folder of them"}),
    "outs": (
        ["--out"],
        {"dest": "outs", "type": Path, "action": "append", "default": [], "metavar": "FILE",
         "help": "also write FILE.html with curves and matrices, or .md, .csv or .tex; may be repeated"},
    ),
    "model": (["model"], {"type": Path, "help": "a run folder, or an export"}),
    "paths": (["paths"], {"type": Path, "nargs": "+", "metavar": "path", "help": "an image, or a folder of them"}),
    "folder": (["folder"], {"type": Path, "help": "class folders, or anything else that --data.root takes"}),
    "run_dir": (["--run_dir"], {"type": Path, "metavar": "DIR", "help": "the new run; by default under runs/"}),
    "top_k": (["--top_k"], {"type": int, "default": 1, "metavar": "K", "help": "rows an image, the likeliest first"}),
    "format": (["--format"], {"choices": ["csv", "json"], "default": "csv"}),
    "container": (["--format"], {"dest": "container", "choices": ["safetensors", "onnx"], "default": "safetensors"}),
    "device": (["--device"], {"help": "such as cpu or cuda:1; an accelerator by default"}),
    "weights": (
        ["--weights"],
        {"type": Path, "action": "append", "default": [], "metavar": "PATH",
         "help": "a local copy of the encoder's weights; repeat it for several encoders"},
    ),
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
    if arguments and arguments[0] not in VERBS and (hint := suggest(arguments[0], VERBS)):
        parser.error(f"there is no command {arguments[0]!r}.{hint}")
    known, flags = parser.parse_known_args(arguments)
    verb = VERBS[vars(known).pop("verb")]
    if "flags" in inspect.signature(verb).parameters:
        return verb, vars(known) | {"flags": flags}
    parser.parse_args(arguments)  # refuses any flags
    return verb, vars(known)


def _set_up_messages(is_shown: bool) -> None:
    if logging.lastResort:  # which prints to standard error, unless the caller has set logging up
        logging.lastResort.setLevel(logging.INFO)
    logging.getLogger(__package__).setLevel(logging.INFO if is_shown else logging.ERROR)
    logging.getLogger("huggingface_hub.utils._http").setLevel(logging.ERROR)  # two lines for each retry
    warnings.filterwarnings("ignore", ".*decompression bomb")  # data/images.py has a limit of its own
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that lacks a class name's letters must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    if not is_shown:
        os.environ["TQDM_DISABLE"] = "1"


def main(arguments: Sequence[str] | None = None) -> None:
    verb, values = _parse(sys.argv[1:] if arguments is None else arguments)
    _set_up_messages(is_speaker() or "flags" not in values)
    try:
        with ending_on_signals(
            "interrupted. The same command resumes." if verb in (fit, learn, encode) else "interrupted."
        ):
            verb(**values)
            sys.stdout.flush()
    except InputError as error:
        fail(error)
    except OSError as error:  # the errors of all other files are an `InputError` by now
        if error.filename or error.errno not in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would try again as it exits
        if error.errno == errno.EPIPE:  # such as `head`, which has read enough
            sys.exit(1)
        fail(InputError(f"cannot write the output: {error.strerror}"))
