"""A run: its config, its folder, and what it shows."""
