"""Heads, which turn an encoder's outputs into logits, and the class statistics that they are fitted from."""
