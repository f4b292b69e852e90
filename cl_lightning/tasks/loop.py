"""Every touch of Lightning's loop internals. `tests/tasks/test_loop.py` fails when they change."""

from datetime import timedelta
from typing import Any, ClassVar

from lightning import Callback, Trainer
from lightning.pytorch.strategies import DDPStrategy

# One fit runs all tasks, and each must end, be fused and be scored in full. These Trainer settings see to that.
TRAINER_SETTINGS: dict[str, Any] = {
    "max_epochs": -1,
    "max_steps": -1,
    "max_time": None,
    "fast_dev_run": False,
    "overfit_batches": 0.0,
    "limit_train_batches": None,
    "limit_val_batches": None,
    "limit_test_batches": None,
    "val_check_interval": None,
    "check_val_every_n_epoch": 1,
    "num_sanity_val_steps": 0,
    "reload_dataloaders_every_n_epochs": 1,
    "use_distributed_sampler": False,
}


def epoch_index(trainer: Trainer) -> int:
    """Return the epoch that runs or is about to. Just after a resume, `trainer.current_epoch` is one too low."""
    return trainer.fit_loop.epoch_progress.current.processed  # type: ignore[attr-defined]


def stop_after(trainer: Trainer, epochs: int) -> None:
    trainer.fit_loop.max_epochs = epochs


def score_after(trainer: Trainer, epochs: int) -> None:
    """Hold the validation loop back until this many epochs of the run are done."""
    trainer.check_val_every_n_epoch = epochs


def renew_optimizers(trainer: Trainer) -> None:
    """Call `configure_optimizers` again, for a fresh optimizer and schedule."""
    trainer.strategy.setup_optimizers(trainer)


def count_step(trainer: Trainer) -> None:
    """Advance `global_step`, for a module that has no optimizer to do so."""
    trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_completed()


def leave_unwrapped(strategy: Any) -> None:
    """Keep DDP from wrapping a module with nothing to train, which it would refuse."""
    strategy.configure_ddp = lambda: None


def checkpoint_of(trainer: Trainer) -> dict[str, Any]:
    """Return what `save_checkpoint` would write. That waits for rank 0 even if rank 0 fails to write."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def leave_signals_alone(trainer: Any) -> None:
    """Lightning would answer SIGTERM late and with status 0, and have the ranks ask each other about it every step."""
    trainer._signal_connector.register_signal_handlers = lambda: None
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None


def is_plain_ddp(strategy: Any) -> bool:
    """Whether each rank holds the whole model, and runs the whole command."""
    return type(strategy) is DDPStrategy and strategy._start_method == "popen"


def wait_at_least(strategy: Any, patience: timedelta) -> None:
    """Set how long DDP's ranks wait for each other, before they connect."""
    strategy._timeout = max(strategy._timeout or patience, patience)


class LeanCallback(Callback):
    """A callback that costs a training step nothing for the per-step hooks that it does not define.

    Lightning wraps every call of a hook in its profiler, an empty one too, but skips a hook that is not callable.
    Subclasses define these hooks as usual, without calling `super()`.
    """

    on_train_batch_start: ClassVar[Any] = None
    on_train_batch_end: ClassVar[Any] = None
    on_before_zero_grad: ClassVar[Any] = None
    on_before_backward: ClassVar[Any] = None
    on_after_backward: ClassVar[Any] = None
    on_before_optimizer_step: ClassVar[Any] = None
