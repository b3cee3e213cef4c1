"""Ranked lists in, one ranked list out. Nothing here does I/O or reads request JSON."""

from esfusion.fusion.lists import fuse

__all__ = ["fuse"]
