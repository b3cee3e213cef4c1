"""The engines' patterns for names, in which only `*` is special."""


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
