"""Mechanisms that need CLIP and its FMM."""
