"""Frozen encoders, which turn images into named outputs and cache them."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
