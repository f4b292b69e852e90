"""The base classes of callbacks that follow the tasks, and of continual-learning mechanisms."""

from typing import TYPE_CHECKING, Any, ClassVar, get_args

from lightning import LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from cl_lightning.tasks.batch import Batch, Step
from cl_lightning.tasks.loop import LeanCallback

if TYPE_CHECKING:
    from cl_lightning.tasks.module import TaskModule


class TaskCallback[Module: TaskModule](LeanCallback):
    """A Lightning callback with hooks for tasks. The module calls them in the order of the Trainer's callbacks.

    The attributes named in `saved` go into the checkpoint and come back on the module's device. They may hold
    tensors, and lists and dicts of tensors and builtins.
    """

    saved: ClassVar[tuple[str, ...]] = ()
    charts: ClassVar[dict[str, str]] = {}  # on the dashboard: titles, and regular expressions for their tags

    @classmethod
    def backbone(cls) -> type:
        """Return the kind of module that it works on: the one in the brackets of its base class."""
        named = (
            kind for base in cls.__mro__ for each in vars(base).get("__orig_bases__", ()) for kind in get_args(each)
        )
        return next((kind for kind in named if isinstance(kind, type) and kind is not Any), object)

    def on_build(self, module: Module) -> None:
        """Check settings or add layers. The scenario is known, and no checkpoint or optimizer is there yet."""

    def inherit(self, module: Module, state: dict[str, Any]) -> None:
        """Take a finished model's `state` over, after `on_build`. The module has one more task than that model."""
        self.load_state_dict(state)

    def on_task_start(self, module: Module) -> None:
        """Run before a task's optimizer is made. Change parameters in place."""

    def on_epoch_begin(self, module: Module) -> None:
        """Run before each epoch, in a task's first one after `on_task_start`."""

    def on_epoch_done(self, module: Module) -> None:
        """Run after each epoch's last step, in a task's last one before `on_task_end`."""

    def on_task_end(self, module: Module) -> None:
        """Run after a task's last step, before it is scored."""

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name, None) for name in self.saved}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name in self.saved:
            setattr(self, name, state_dict[name])

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.load_state_dict(move_data_to_device(self.state_dict(), pl_module.device))


class Mechanism[Module: TaskModule](TaskCallback[Module]):
    """A part of a continual-learning method. It may add samples and loss terms to each training step."""

    title: str | None = None  # in reports. By default its class path, and "" for an aid that makes no other method.
    exemplars = 0  # old images that it keeps, which a run's results state
    adds_old_classes = False  # whether its extra samples have old labels, which the cross-entropy must then cover

    def extra_samples(self, module: Module, batch_index: int) -> Batch | None:
        """Return more samples for this step's cross-entropy."""
        return None

    def adjust_logits(self, module: Module, logits: Tensor) -> Tensor:
        """Change the logits that the cross-entropy sees. Scoring never calls this."""
        return logits

    def loss(self, module: Module, step: Step) -> dict[str, Tensor]:
        """Return weighted loss terms, by the name that TensorBoard shows."""
        return {}

    def describe(self, module: Module) -> dict[str, Any]:
        """Return entries for the provenance in `results.json`, where the data has decided how it runs."""
        return {}
