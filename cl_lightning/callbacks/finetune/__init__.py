"""Mechanisms for any fine-tuned network."""
