"""Ranked lists in, one ranked list out. Nothing here does I/O or reads request JSON."""

from esfusion.fusion.lists import fuse, register_method, register_normalizer

__all__ = ["fuse", "register_method", "register_normalizer"]
