"""Finds the hit that a code or a rare name asks for. No vector's opinion should put another ahead of it."""

import re
from collections.abc import Mapping

from esfusion.engines.documents import DocKey
from esfusion.engines.source import text_keys, texts_in
from esfusion.syntax.words import Words
from esfusion.wire import Json

# A query this short may be a name. In a longer one only a code counts: a word with a letter and several digits.
_MOST_WORDS = 4
_CODE = re.compile(r"(?=\S*[^\W\d])(?=(?:\S*?\d){3})\w(?:\S*\w)?")
# More hits than this hold it only if it is not rare.
_MOST_HOLDERS = 3


def first_code(terms: list[str]) -> str | None:
    """Returns the first of these words that is a code, such as a SKU or an error number."""
    codes = (_CODE.match(term[:64].lstrip("\"'([")) for term in terms if not term.isalpha())
    return next((code[0] for code in codes if code), None)


def is_only_codes(text: str) -> bool:
    """Tells whether each word of a query is a code or a number, with at least three digits in all."""
    terms = [term for term in text.split() if any(map(str.isalnum, term))]
    # Scripts without case, such as Chinese, also do without spaces, so a whole sentence can look like a code.
    if any(letter.isalpha() and letter.upper() == letter.lower() for letter in text):
        return False
    has_digits = len(re.findall(r"\d", text)) >= 3
    return has_digits and all(first_code([term]) or not any(map(str.isalpha, term)) for term in terms)


def exact_match(words: Words, sources: Mapping[DocKey, Json]) -> DocKey | None:
    """Returns the first of the lexical leg's hits among the few that hold the query, or its code, as typed."""
    terms = words.text.casefold().split()
    phrases = [terms] if 0 < len(terms) <= _MOST_WORDS else []
    if len(terms) > 1 and (code := first_code(terms)):
        phrases.append([code])
    if not phrases:
        return None
    # The mapping may copy any other text, such as a title or a code, into a searched field.
    texts = {
        key: "\0".join(texts_in(each, [*words.fields, *text_keys(each)])).casefold() for key, each in sources.items()
    }
    for phrase in phrases:
        # A word that no hit holds may be of any length, and a long one is slow to compile.
        likely = {key: text for key, text in texts.items() if all(term in text for term in phrase)}
        if not likely:
            continue
        # A code may go on after a dash, a dot or a slash, and is then another code.
        whole = re.compile(r"(?<!\w)(?<!\w[-./])" + r"\s+".join(map(re.escape, phrase)) + r"(?![-./]?\w)")
        holders = [key for key, text in likely.items() if whole.search(text)]
        if 0 < len(holders) <= _MOST_HOLDERS:
            return holders[0]
    return None
