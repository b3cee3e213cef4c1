"""Reads a request once, into the frozen values of `search.py`. `parse.py` is the way in, and nothing here does I/O."""
