"""Stand-ins for an embedder and a reranker. As a plugin, this module does nothing."""

import math


def embed(texts: list[str]) -> list[list[float]]:
    return [[math.cos(len(text)), math.sin(len(text))] for text in texts]


def rerank(query: str, texts: list[str]) -> list[float]:
    return [math.sin(len(query) + len(text)) for text in texts]
