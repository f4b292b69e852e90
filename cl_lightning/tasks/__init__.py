"""What a task is, and the base classes that backbones and mechanisms build on."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
