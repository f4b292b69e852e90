"""The choice of each task's best epoch, as in Inf-SSM's protocol."""

from torch import Tensor

from cl_lightning.finetune import FineTuneModule
from cl_lightning.tasks import Mechanism
from cl_lightning.utils.errors import InputError


class BestEpoch(Mechanism[FineTuneModule]):
    """Ends each task with the weights of the first epoch that did best on the task's own held-out images.

    Those are `data.selection_share` of its training images, scored by arg-max over all classes seen so far. A task
    with none keeps its last epoch.
    """

    title = ""
    saved = ("correct", "weights")

    def __init__(self) -> None:
        self.correct = -1
        self.weights: dict[str, Tensor] = {}

    def on_build(self, module: FineTuneModule) -> None:
        if module.trainer.state.fn == "fit" and not module.data.selection_share:
            raise InputError("BestEpoch needs images to choose by: set --data.selection_share, or switch it off.")

    def on_epoch_done(self, module: FineTuneModule) -> None:
        inputs, rows, labels = module.data.task_images(held_out=True)
        logits = module.apply_to(inputs, rows)[1][:, : module.new_labels.stop]
        if (correct := int((logits.argmax(1).cpu() == labels).sum())) > self.correct or not len(rows):
            self.correct, self.weights = correct, module.copy_weights()
        if module.epoch + 1 == module.epochs:  # before any `on_task_end`, whatever the order of the mechanisms
            module.network.load_state_dict(self.weights)
            self.correct, self.weights = -1, {}
