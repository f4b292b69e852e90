"""A frozen CLIP, and the small module that is trained on its features."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
