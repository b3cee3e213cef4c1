"""Tells from a mapping and a sample of documents which fields are worth a model's reading, for `esfusion init`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from esfusion.clients.cluster import Cluster, index_path
from esfusion.corpus.cells import words_of
from esfusion.engines.mappings import TEXT_TYPES, fields_of
from esfusion.vectors.recipe import prose_at
from esfusion.wire import Json

_SAMPLE, _FEW = 200, 10  # documents. A field that fewer of them have gets a sample of its own
_MOST_CHARACTERS = 5000  # of each text
_TITLE = re.compile(
    r"(title|headline|heading|subject|question)$|(^|__|(product|item|display)[_.]?)name$", re.IGNORECASE
)
_PEOPLE = "author|customer|client|user|contact|owner|person|employee|patient|member|sender|recipient"
_PERSONAL = re.compile(
    rf"\b(({_PEOPLE})s?( display)?|first|last|sur|full) ?names?$|\b(author|e ?mail)s?$|\b(address(es)?|street)\d?\b"
)
_PARTIAL_WORDS = re.compile("ngram|autocomplete", re.IGNORECASE)
_WORD = re.compile(r"""[("'\u2018\u201c]*[^\W\d_]+([-'\u2019][^\W\d_]+)*[)"'\u2019\u201d.,:;!?]*""")
_ENGLISH = re.compile(r" (the|and|of|for|with|to|is|in)(?= )")
_OTHER_LANGUAGES = re.compile(r" (der|die|und|mit|ist|le|les|et|des|pour|el|los|y|para|con|di|il|che|het|een|och)(?= )")


class Choice(NamedTuple):
    """What to do with one text field."""

    searched_as: str | None  # the field, or its sub-field, whose searches gain a kNN leg
    why: str
    texts: Sequence[str] = ()  # if it is embedded


def choose_fields(cluster: Cluster, index: str, mappings: Sequence[Json]) -> dict[str, Choice]:
    """Returns a choice for each text field, with the shortest texts first."""
    fields = {name: found for mapping in mappings for name, found in _text_fields(mapping)}
    documents = _sample(cluster, index, list(fields), {"match_all": {}}, _SAMPLE) if fields else {}
    for name, (searched_as, _) in fields.items():
        if len(documents) >= _SAMPLE and sum(name in each for each in documents.values()) < _FEW:
            documents |= _sample(cluster, index, list(fields), {"exists": {"field": searched_as}}, _FEW)
    texts = {name: [each[name] for each in documents.values() if name in each] for name in fields}
    names = sorted(texts, key=lambda name: (median(map(len, texts[name] or [""])), len(name)))
    choices = {name: _by_itself(name, *fields[name], texts[name]) for name in names}
    for name in reversed(names):  # of two that are the same, the one with the shorter name stays
        holders = (other for other in names if other != name and choices[other].texts)
        having = [each for each in documents.values() if name in each]
        holder = next((other for other in holders if all(each[name] in each.get(other, "") for each in having)), None)
        if holder and choices[name].texts:
            choices[name] = Choice(choices[name].searched_as, f"repeats a part of {holder}")
    return choices


def seems_english(texts: Sequence[str]) -> bool:
    whole = " ".join(texts).casefold()
    words, letters = whole.split(), [each for each in whole if each.isalpha()]
    has_other_letters = sum(not each.isascii() for each in letters) > 2 + 0.005 * len(letters)
    english, other = (len(small_words.findall(whole)) for small_words in (_ENGLISH, _OTHER_LANGUAGES))
    return not has_other_letters and other <= max(english / 2, 0.01 * len(words))


def _text_fields(mapping: Json) -> Iterator[tuple[str, tuple[str, str]]]:
    """Yields each field with the name by which its words are searched, which may be a sub-field's, and its analyzer."""
    for name, spec, origin, is_nested in fields_of(mapping):
        if name != origin or is_nested:  # nested objects may each have their own readers
            continue
        ways = {name: spec} | {f"{name}.{sub}": each for sub, each in spec.get("fields", {}).items()}
        way = next((each for each in ways if ways[each].get("type") in TEXT_TYPES), None)
        if way and (ways[way].get("index", True) or "copy_to" in spec) and not re.search("[*^]", way):
            yield name, (way, ways[way].get("analyzer", ""))


def _sample(cluster: Cluster, index: str, fields: list[str], query: Json, size: int) -> dict[str, Mapping[str, str]]:
    """Returns the same random documents each time, each as its texts by field."""
    shuffled = {"function_score": {"query": query, "random_score": {"seed": 0, "field": "_seq_no"}}}
    found = cluster.call("POST", index_path(index, "_search"), {"query": shuffled, "size": size, "_source": fields})
    return {
        f"{hit['_index']}/{hit['_id']}": {
            name: text[:_MOST_CHARACTERS] for name in fields if (text := prose_at(hit.get("_source", {}), name).strip())
        }
        for hit in found["hits"]["hits"]
    }


def _by_itself(name: str, searched_as: str, analyzer: str, texts: Sequence[str]) -> Choice:
    if not texts:
        return Choice(None, "has no text of its own in `_source`")
    tokens = [text.split() for text in texts]
    # Many scripts have marks that are no letters, or put no spaces between words.
    words = [[each for each in own if _WORD.fullmatch(each) or max(each) >= "\u0900"] for own in tokens]
    length = median(sum(len(each) / 1.5 if max(each) >= "\u0e00" else 1 for each in own) for own in words)
    count = sum(map(len, words))
    if _PARTIAL_WORDS.search(analyzer) or analyzer == "keyword":
        return Choice(None, "is searched by parts of words, or as a whole")
    if count < 0.4 * sum(map(len, tokens)):
        return Choice(None, "holds codes, ids or links")
    if length < 3 and not _TITLE.search(name):
        return Choice(None, "holds short labels, which searches filter by or look up")
    if len(set(texts)) < len(texts) / 10 and length < 8 and not _TITLE.search(name):
        return Choice(None, "holds the same few values")
    if _PERSONAL.search(words_of(name)):
        return Choice(None, "seems by its name to hold people's names or addresses")
    return Choice(
        searched_as, f"holds prose of about {length:.0f} words" if length >= 3 else "holds titles or names", texts
    )
