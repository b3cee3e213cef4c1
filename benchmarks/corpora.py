"""Generated collections, for sizes that no judged collection has, and embedders that take no time."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

_VECTORS = np.random.default_rng(0).normal(size=(4096, 384)).astype(np.float32)
_WORDS, _TOPICS, _QUERIES = 30_000, 200, 2000


@dataclass(frozen=True)
class Generated:
    documents: int = 5000
    dimensions: int = 384
    extra_bytes: int = 0  # of a stored field that no search asks for

    @property
    def name(self) -> str:
        return f"generated-{self.documents}-{self.dimensions}-{self.extra_bytes}"

    def write(self, parent: Path) -> Path:
        """A BEIR folder. A document's topic shifts both its words, which follow Zipf's law, and its vector."""
        folder, rng = parent / self.name, np.random.default_rng(0)
        folder.mkdir()
        frequency = 1 / np.arange(10, _WORDS + 10)
        cumulative = np.cumsum(frequency / frequency.sum())
        # Real embeddings vary in far fewer directions than they have dimensions.
        centres, directions = rng.normal(size=(_TOPICS, 32)), rng.normal(size=(32, self.dimensions))

        def text(topic: int, length: int) -> str:
            words = np.searchsorted(cumulative, rng.random(length))
            words[::3] = (words[::3] + 137 * topic) % _WORDS
            return " ".join([f"w{word}" for word in words.tolist()])

        for name, count, length in (("corpus", self.documents, 100), ("queries", _QUERIES, 8)):
            topics = rng.integers(_TOPICS, size=count)
            vectors = ((centres[topics] + rng.normal(size=(count, 32))) @ directions).astype(np.float32)
            np.save(folder / f"{name}.npy", vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
            with (folder / f"{name}.jsonl").open("w") as file:
                for number, topic in enumerate(topics.tolist()):
                    record = {"_id": f"d{number}", "title": text(topic, 6), "text": text(topic, length)}
                    if name == "corpus":
                        record |= {"colour": f"c{number % 5}", "product": f"p{rng.integers(count // 3)}"}
                        record |= {"extra": text(topic, self.extra_bytes // 6)} if self.extra_bytes else {}
                    print(json.dumps(record), file=file)
        return folder


def instant(texts: list[str]) -> Any:
    """Picks one of some random vectors for each text."""
    return _VECTORS[[zlib.crc32(text.encode()) % len(_VECTORS) for text in texts]]


def tiny(texts: list[str]) -> Any:
    """Gives vectors so short that the engine takes little time too."""
    return instant(texts)[:, :4]
