"""Frozen encoders, which turn images into named outputs and cache them."""
