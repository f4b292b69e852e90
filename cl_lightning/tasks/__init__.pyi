from .batch import Batch as Batch
from .batch import Step as Step
from .callback import Mechanism as Mechanism
from .callback import TaskCallback as TaskCallback
from .module import TaskModule as TaskModule
from .scenario import Scenario as Scenario
