from .batch import Batch as Batch
from .batch import Step as Step
from .mechanism import Mechanism as Mechanism
from .module import TaskModule as TaskModule
from .scenario import Scenario as Scenario
