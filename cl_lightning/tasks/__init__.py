"""What a task is, and the base classes that backbones and mechanisms build on."""

from cl_lightning.tasks.batch import Batch, Step
from cl_lightning.tasks.mechanism import Mechanism
from cl_lightning.tasks.module import TaskModule
from cl_lightning.tasks.scenario import Scenario

__all__ = ["Batch", "Mechanism", "Scenario", "Step", "TaskModule"]
