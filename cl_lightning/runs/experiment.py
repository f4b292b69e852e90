"""From configs and flags to a Trainer, a module and a DataModule."""

import argparse
import json
import logging
import re
import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import yaml
from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from cl_lightning.callbacks.clip.update_overlap import UpdateOverlap
from cl_lightning.data import TaskDataModule
from cl_lightning.encoders.settings import located
from cl_lightning.runs import launch
from cl_lightning.runs.config import Settings, flatten
from cl_lightning.runs.config_errors import explain, refuse_nulls, tidy_help
from cl_lightning.runs.default_encoder import give_way
from cl_lightning.runs.folder import CheckpointIO
from cl_lightning.runs.upgrade import upgrade_flags
from cl_lightning.tasks import Mechanism, TaskModule
from cl_lightning.tasks.loop import TRAINER_SETTINGS
from cl_lightning.tasks.previous_run import PreviousRun
from cl_lightning.utils.errors import InputError, blame, suggest

# The run folder does its own checkpoints. One device is the fastest for a module as small as the FMM.
FIXED = TRAINER_SETTINGS | {"enable_checkpointing": False}
DEFAULTS = FIXED | {"devices": 1, "enable_model_summary": False}


def _quieten_lightning() -> None:
    """Its notes and tips are about one task, DataLoaders and loggers that a run here does not have."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", "Checkpoint directory .* is not empty")  # as it is whenever a run resumes
    warnings.filterwarnings("ignore", ".*LeafSpec", module="lightning")  # PyTorch's notice to Lightning


def _find_own_code(settings: Settings) -> None:
    """Let a config name a class whose file lies beside it. A checkpoint's settings have no such folder."""
    values = flatten(settings)
    for key, file in getattr(settings, "files", {}).items():
        top = str(values.get(key)).partition(".")[0]
        is_beside = key.endswith("class_path") and PathFinder.find_spec(top, [str(file.parent)])
        if is_beside and str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))


def _with_nulls_as_configs(flags: Sequence[str]) -> list[str]:
    """jsonargparse turns null into the text 'None' in a flag for a class inside a class, but not in a config.

    >>> _with_nulls_as_configs(["--model.encoder.image_size", "null", "--data.root=null"])
    ['--config={"model": {"encoder": {"image_size": null}}}', '--data.root=null']
    """
    arguments: list[str] = []
    for flag in flags:
        joined = f"{arguments[-1]}={flag}" if arguments and not flag.startswith("--") else flag
        null = re.fullmatch(r"--((?:model|trainer|mechanisms\.\w+)(?:\.\w+){2,})=(?:null|Null|NULL|~)", joined)
        if not null:
            arguments.append(flag)
            continue
        if joined != flag:
            arguments.pop()
        nested: Settings | None = None
        for name in reversed(null[1].split(".")):
            nested = {name: nested}
        arguments.append(f"--config={json.dumps(nested)}")
    return arguments


def _listed(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given] if given else []


class Experiment(LightningCLI):
    """Parses merged `settings` and the `flags` that override them. `resolved` is the outcome, with all defaults.

    `weights` are local copies of the encoders' weights.
    """

    model: TaskModule
    datamodule: TaskDataModule

    def __init__(self, verb: str, settings: Settings, flags: Sequence[str] = (), weights: Sequence[Path] = ()) -> None:
        _quieten_lightning()
        flags = upgrade_flags(settings, flags)
        give_way(settings, flags)
        _find_own_code(settings)
        self._settings, self._flags, self._weights = settings, flags, weights
        self._configured = list(settings.get("mechanisms", {}))
        flagged = (match[1] for flag in flags if (match := re.match(r"--mechanisms\.(\w+)", flag)))
        self._names = list(dict.fromkeys([*self._configured, *flagged]))
        self._arguments = [
            "--config",
            json.dumps(settings, default=str, ensure_ascii=False),
            *_with_nulls_as_configs(flags),
        ]
        super().__init__(
            TaskModule,
            TaskDataModule,
            subclass_mode_model=True,
            save_config_callback=None,
            trainer_defaults=DEFAULTS | launch.layout(),
            seed_everything_default=0,
            parser_kwargs={
                "prog": f"cl-lightning {verb}",
                "usage": "%(prog)s ... [--SETTING VALUE]",
                "description": "Settings, which flags override.",
                "exit_on_error": False,
            },
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--run_dir", type=Path | None, help="The run folder. By default runs/CONFIG_seedN.")
        tidy_help(parser, hidden=[f"trainer.{key}" for key in FIXED])  # which are refused
        for name in self._names:  # an argument each, so that an overlay or a flag changes one and keeps the rest
            parser.add_argument(f"--mechanisms.{name}", type=Mechanism | None, help="A mechanism, or null for none.")

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        try:
            self.config = parser.parse_args(self._arguments)
        except argparse.ArgumentError as error:
            flagged = {flag.removeprefix("--").partition("=")[0] for flag in self._flags}
            files = {key: file for key, file in getattr(self._settings, "files", {}).items() if key not in flagged}
            raise InputError(explain(str(error), self._settings, files, parser)) from error
        refuse_nulls(self.config.as_dict())
        for name in self._names[len(self._configured) :]:
            if self.config.mechanisms[name] is None:
                raise InputError(f"There is no mechanism {name!r} to switch off.{suggest(name, self._configured)}")
        for key, value in FIXED.items():
            if self.config.trainer[key] != value:
                raise InputError(
                    f"--trainer.{key} cannot be set: each task must run to its end and be scored and saved. "
                    "For a shorter run, lower --model.epochs or --data.images_per_class."
                )
        if self.config.trainer.accumulate_grad_batches < 1:
            raise InputError("--trainer.accumulate_grad_batches must be at least 1.")
        if self.config.seed_everything is False or self.config.seed_everything not in range(2**32):
            raise InputError("--seed_everything must be a number from 0 to 4294967295.")
        for key, value in list(self.config.items()):  # so that the run can be used from any folder
            if isinstance(value, Path) and key.startswith(("data.", "model.init_args.head.")):
                self.config[key] = value.expanduser().absolute()
        if self.config.get("model.init_args.encoder"):
            given = self._dumped()["model"]["init_args"]["encoder"]
            if (found := located(given, self._weights)) != given:
                self.config = self.parser.parse_object({"model": {"init_args": {"encoder": found}}}, self.config)
        elif self._weights:
            raise InputError("--weights is for `model.encoder`. Vim takes its first weights as --model.pretrained.")

    def _dumped(self) -> Settings:
        with blame("the settings cannot be stored in config.yaml", yaml.YAMLError, TypeError, ValueError):
            return yaml.safe_load(self.parser.dump(self.config, skip_unset=False))

    def instantiate_classes(self) -> None:
        self.resolved = self._dumped()
        self.resolved.pop("run_dir")
        try:
            self.config_init = self.parser.instantiate(self.config)
        except ValueError as error:  # jsonargparse wraps what a constructor raises
            raise InputError(str(error.__cause__ or error)) from error
        self.model, self.datamodule = self.config_init.model, self.config_init.data

    def flagged_data(self) -> frozenset[str]:
        """Name the data's settings that the flags give, whatever the configs say."""
        others = json.dumps({key: x for key, x in self._settings.items() if key != "data"}, default=str)
        flagged = self.parser.parse_args(["--config", others, *self._arguments[2:]], defaults=False)
        return frozenset(flagged.as_dict().get("data", ()))

    def follow(self, previous: PreviousRun) -> None:
        self.model.follow(previous)
        self.datamodule.follow(previous)

    def mechanisms(self) -> list[Mechanism]:
        mechanisms = [each for name in self._names if (each := self.config_init[f"mechanisms.{name}"])]
        if twice := [key for key, count in Counter(each.state_key for each in mechanisms).items() if count > 1]:
            raise InputError(f"Two mechanisms are a {twice[0]}. Make one a subclass, to keep their states apart.")
        return mechanisms

    def make_trainer(self, callbacks: Sequence[Any], **settings: Any) -> Trainer:
        """Make the Trainer, with the mechanisms in the order of the config and then `callbacks`."""
        settings = {**self.config_init.trainer, **settings}
        if not self.model.automatic_optimization:  # it has no gradients, and Lightning would refuse these
            settings |= {"gradient_clip_val": None, "accumulate_grad_batches": 1}
        settings["enable_checkpointing"] = any(isinstance(each, Checkpoint) for each in _listed(settings["callbacks"]))
        plugins = [CheckpointIO(), *_listed(settings["plugins"])]
        if not any(isinstance(each, ClusterEnvironment) for each in plugins):
            plugins.append(launch.environment())
        with blame("bad --trainer setting", ValueError, ImportError, MisconfigurationException):
            watchers = [UpdateOverlap()] if isinstance(self.model, UpdateOverlap.backbone()) else []
            callbacks = [*self.mechanisms(), *watchers, *callbacks, launch.DdpTuning()]
            return self._instantiate_trainer(settings | {"plugins": plugins}, callbacks)
