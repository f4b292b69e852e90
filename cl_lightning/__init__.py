"""Teach an image classifier new classes without keeping old images."""
