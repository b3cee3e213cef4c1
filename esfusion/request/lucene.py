"""Tells the words of a `query_string` from the rest of it, which restricts.

The engine always runs the query as it was written. This only says what the kNN leg looks for, and what limits it.
"""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_ESCAPED = re.compile(r"\\(.)", re.DOTALL)
# A sign is an operator wherever a term can start, but `c++` is a word. Quotes after digits are inch marks.
_OPERATORS = r'[|*]|~\d|(^|[\s()"])[-+]|\+-|(?<!\d)"[^"]*"|"[^"]*(?<!\d)"'
SYNTAX = {
    "simple_query_string": re.compile(_OPERATORS),
    "query_string": re.compile(_OPERATORS + r'|["~:=<>!{}\[\]^?/]|&&|\b(AND|OR|NOT)\b'),
}
_MOST_CHARACTERS = 4000  # that are parsed
_GROUPS, _RESTRICTIONS = ("Group", "FieldGroup"), ("SearchField", "Phrase", "Not", "Prohibit")


class Typed(NamedTuple):
    words: str
    requires_all: bool = False  # they are joined by AND
    rest: str | None = None  # the query with `*:*` in their place, if it has more than them


def read_syntax(kind: str, query: str, field: str | None, joins_by_and: bool) -> Typed | None:
    """Returns None if the query has no free text, or if in doubt. `field` is the only one that its clause searches."""
    if _is_plain(kind, query):
        return Typed(unescaped(query))
    if kind != "query_string" or not (tree := _parsed(query)):
        return None
    operands = [tree] if _words_in(tree, field) else list(_operands(tree, joins_by_and))
    texts = [each for each in operands if _words_in(each, field)]
    others = [each for each in operands if not _words_in(each, field)]
    # Of two groups of words, either may be meant as a restriction.
    is_one_text = len(texts) == 1 or {_kind(each) for each in texts} == {"Word"}
    words = " ".join(word for each in texts for word in _words_in(each, field))
    if not (is_one_text and _is_plain(kind, words) and all(_kind(each) in _RESTRICTIONS for each in others)):
        return None
    requires_all = len(texts) > 1 or any(map(_has_and, texts))
    for each in reversed(texts):
        query = f"{query[: each.pos]} *:* {query[each.pos + each.size :]}"
    return Typed(unescaped(words), requires_all, query if others else None)


def field_picked_by(query: str) -> set[str]:
    """Returns the field of a query such as `colour:red`, if it is one."""
    tree = _parsed(query)
    return {tree.name} if _kind(tree) == "SearchField" else set()


def unescaped(query: str) -> str:
    return _ESCAPED.sub(r"\1", query)


def _is_plain(kind: str, query: str) -> bool:
    """After several words, a `?` ends a question. Anywhere else it is a wildcard."""
    *start, last = _ESCAPED.sub("_", query).split() or [""]
    last = last.removesuffix("?") if start and last[:-1].isalpha() else last
    return not SYNTAX[kind].search(" ".join([*start, last]))


@functools.lru_cache(maxsize=16)  # the finder asks several times about one clause
def _parsed(query: str) -> Any:
    from luqum.thread import parse  # which is slow to import

    if set(filter(str.isspace, query)) - set(" \t\r\n\u3000"):  # to Lucene, other spaces are part of a word
        return None
    try:
        return parse(query) if len(query) <= _MOST_CHARACTERS and query.count("(") <= 50 else None
    except (ValueError, ArithmeticError):  # the cluster says what is wrong, or reads it in its own way
        return None


def _kind(node: Any) -> str:
    return type(node).__name__


def _words_in(node: Any, field: str | None) -> list[str]:
    """Returns a node's words, if it has nothing else. Brackets among them are a person's, but not beside an AND."""
    kind = _kind(node)
    if kind == "Word":
        return [node.value]
    is_joined = kind in ("AndOperation", "OrOperation") and {_kind(each) for each in node.children} == {"Word"}
    if not (is_joined or kind in (*_GROUPS, "UnknownOperation") or (kind == "SearchField" and node.name == field)):
        return []
    found = [_words_in(each, field) for each in node.children]
    return [word for words in found for word in words] if all(found) else []


def _has_and(node: Any) -> bool:
    return _kind(node) == "AndOperation" or any(map(_has_and, node.children))


def _operands(node: Any, joins_by_and: bool) -> Iterator[Any]:
    """Yields what a node requires side by side. A group of words stays one operand."""
    kind = _kind(node)
    is_conjunction = kind == "AndOperation" or (kind == "UnknownOperation" and joins_by_and)
    if is_conjunction or (kind == "Group" and not _words_in(node, None)):
        for each in node.children:
            yield from _operands(each, joins_by_and)
    else:
        yield node
