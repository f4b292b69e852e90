"""Heads, which turn an encoder's outputs into logits, and the class statistics that they are fitted from."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
