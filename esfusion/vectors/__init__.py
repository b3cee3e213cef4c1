"""Keeps documents' vectors in step with their text. All of it is plans, without I/O."""
