"""Mechanisms that need Vim's state-space systems."""
