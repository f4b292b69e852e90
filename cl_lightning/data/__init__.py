"""Data sources, and the DataModule that cuts them into tasks."""

from cl_lightning.data.datamodule import TaskDataModule

__all__ = ["TaskDataModule"]
