"""The wording that every verdict shares."""

from collections.abc import Iterable


def listed(words: Iterable[str]) -> str:
    """Returns one or more words as in "a, b and c"."""
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def shown_p(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def p_in_table(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.3f}"
