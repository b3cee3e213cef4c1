"""The engines' patterns for names, in which only `*` is special."""

from collections.abc import Sequence
from fnmatch import fnmatchcase


def matches(pattern: str, text: str) -> bool:
    """Requests bring these patterns, and `fnmatch` would compile and keep a regular expression for each."""
    if len(pattern) - pattern.count("*") > len(text):
        return False
    first, *parts = pattern.split("*")
    if not parts:
        return pattern == text
    at, end = len(first), len(text) - len(last := parts.pop())
    if not (text.startswith(first) and text.endswith(last)):
        return False
    for part in filter(None, parts):
        if (found := text.find(part, at, end)) < 0:
            return False
        at = found + len(part)
    return True


def covered(indices: Sequence[str], patterns: Sequence[str]) -> bool:
    """Tells whether the patterns cover every index, alias or pattern that a request names."""
    return all(any(fnmatchcase(index, pattern) for pattern in patterns) for index in indices)
