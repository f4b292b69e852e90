"""A frozen CLIP, and the small module that is trained on its features."""

from cl_lightning.clip.encoder import ClipEncoder
from cl_lightning.clip.module import ClipModule

__all__ = ["ClipEncoder", "ClipModule"]
