from .datamodule import TaskDataModule as TaskDataModule
