"""Checks and measures rankings. It searches through the same code that serves them."""
