"""A profile's `fitted_on`, which remembers the queries that it was tuned on without holding their text."""

import hashlib
from collections.abc import Iterable

# Of more queries, those with the lowest fingerprints are kept. They are a fair sample, and keep the config short.
_MOST = 128


def fitted_on(texts: Iterable[str]) -> str:
    """Returns the setting's value for these queries."""
    return " ".join(sorted(set(map(_fingerprint, texts)))[:_MOST])


def share_fitted_on(setting: str | None, texts: Iterable[str]) -> float:
    """Returns the share of these queries that a profile was tuned on. It is an estimate if it kept only a sample."""
    sample = set((setting or "").split())
    if not sample:
        return 0.0
    highest = max(sample)
    known = [each in sample for each in map(_fingerprint, texts) if len(sample) < _MOST or each <= highest]
    return sum(known) / max(1, len(known))


def _fingerprint(text: str) -> str:
    # Any change here makes stored profiles forget their queries.
    return hashlib.sha256(" ".join(text.casefold().split()).encode(errors="replace")).hexdigest()[:8]
