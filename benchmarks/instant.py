"""Embedders that take no time, so that a benchmark measures the rest."""

import zlib
from typing import Any

import numpy as np

_VECTORS = np.random.default_rng(0).normal(size=(4096, 384)).astype(np.float32)


def instant(texts: list[str]) -> Any:
    """Picks one of some random vectors for each text."""
    return _VECTORS[[zlib.crc32(text.encode()) % len(_VECTORS) for text in texts]]


def tiny(texts: list[str]) -> Any:
    """Gives vectors so short that the engine takes little time too."""
    return instant(texts)[:, :4]
