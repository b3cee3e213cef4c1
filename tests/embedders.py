"""An embedder that the proxy's process can import too. The text "fox" is at the origin, and so is any other."""

import os
import random
import zlib
from pathlib import Path


def origin(texts):
    """A text that names a file is written to it, so that a test can count the calls."""
    for text in texts:
        if os.sep in text and "pytest" in text:
            with Path(text.split()[-1]).open("a") as file:
                file.write(text + "\n")
    if "broken" in texts[0]:
        raise RuntimeError(texts[0])
    return [[0, 0, 0] if "wide" in text else [0, 0] for text in texts]


def near_origin(texts):
    """Each text gets a vector of its own, always the same."""
    return [[zlib.crc32(text.encode()) % 10 / 100, 1.0] for text in texts]


DIMS = 128
SAME_AS = {"jaket": "jacket", "coat": "jacket", "куртка": "jacket", "desk": "table", "boiler": "kettle"}


def meanings(texts):
    """Each word points its own way, and a text is the sum of its words. Cyrillic words also have a part in common."""

    def of_word(word):
        rng = random.Random(SAME_AS.get(word, word))
        common = 9 if word not in SAME_AS and "\u0430" <= word[0] <= "\u044f" else 0
        return [common, *(rng.gauss(0, 1) for _ in range(DIMS - 1))]

    sums = [list(map(sum, zip(*map(of_word, text.lower().split()), strict=True))) for text in texts]
    return [[value / sum(each * each for each in vector) ** 0.5 for value in vector] for vector in sums]


RULE = {"index": "test-*", "text_fields": ["text"], "vector_field": "vec", "embedder": "origin", "model_ids": "abc"}
CONFIG = {"embedders": {"origin": {"function": "tests.embedders:origin"}}, "rules": [RULE]}


asked_of_reranker, read_by_reranker = [], []


def noting_reranker(query, texts):
    asked_of_reranker[:], read_by_reranker[:] = [query], texts
    return [len(text) for text in texts]


def unimpressed(query, texts):
    return [0.00001] * len(texts)


def by_logit(query, texts):
    return [-float(len(text)) for text in texts]
