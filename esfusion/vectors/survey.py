"""Finds what share of documents has a vector of its present text, for `doctor` and the metrics."""

from dataclasses import dataclass
from typing import Any

from esfusion.config.settings import IndexRule, TextRule
from esfusion.engines.dialect import Engine
from esfusion.engines.source import text_at
from esfusion.vectors.entries import EVERYTHING, DocumentEntry
from esfusion.vectors.index import Entry, VectorIndex, entries_search, find
from esfusion.vectors.layout import Layout, describe, read_documents
from esfusion.vectors.recipe import Texts, model_prefix, title_and_others, titled, vector_index_of, whole_text
from esfusion.wire import Plan

SAMPLE = 500  # documents, since only its text tells whether a document's vector is fresh
_SAMPLE_OF_LONG_TEXTS = 100
_EXAMPLES = 7


@dataclass(frozen=True)
class Freshness:
    """The state of one model's vectors."""

    rule: TextRule
    index: VectorIndex | None  # None if the documents hold them
    sampled: int  # documents with text
    fresh: int
    is_exact: bool  # the sample was all of them
    of_other_models: int = 0
    examples: tuple[tuple[str, Any], ...] = ()  # from a vector index: a few texts, each with its vector

    @property
    def share(self) -> float:
        return self.fresh / self.sampled if self.sampled else 1.0


def survey(engine: Engine, name: str, rule: IndexRule) -> Plan[list[Freshness]]:
    """Returns the state of each of a rule's kinds of vector behind a name, unless the application keeps them."""
    assert rule.text
    described = yield from describe(engine, name)
    if not (layouts := {index: Layout.of(engine, index, each, rule.text) for index, each in described.items()}):
        return []
    one = next(iter(layouts.values()))
    source = {path for each in layouts.values() for path in each.paths}
    source |= {each.fingerprint_field for each in one.recipes}
    size = min(_SAMPLE_OF_LONG_TEXTS if rule.text.passages else SAMPLE, *(each.window for each in layouts.values()))
    body = {"size": size, "query": {"function_score": {"random_score": {}}}, "_source": sorted(source)}
    hits, found = (yield from read_documents(engine, name, body))["hits"], []
    for place, recipe in enumerate(one.recipes):
        pairs = [(layouts.get(hit["_index"], one), hit) for hit in hits]
        due = ((DocumentEntry.of(layout, layout.recipes[place], hit), layout.recipes[place]) for layout, hit in pairs)
        wanted = [(each, own) for each, own in due if each]
        index = yield from find(vector_index_of(recipe.rule), rule.patterns, name.split(","))
        is_stamped = all(recipe.fingerprint_field in each.old_fields for each in layouts.values())
        if index and (index.is_complete or not is_stamped):
            fresh, examples = yield from _in_vector_index(index, [each for each, _ in wanted])
            found.append(Freshness(recipe.rule, index, len(wanted), fresh, len(hits) < size, examples=examples))
        elif is_stamped or rule.text.embed_writes or place:
            stamps = [(text_at(it.source, own.fingerprint_field), own.fingerprint(it.texts)) for it, own in wanted]
            others = sum(bool(has) and not has.startswith(model_prefix(recipe.rule.embedder)) for has, _ in stamps)
            fresh = sum(has == right for has, right in stamps)
            found.append(Freshness(recipe.rule, None, len(wanted), fresh, len(hits) < size, others))
    return found


def _in_vector_index(index: VectorIndex, wanted: list[DocumentEntry]) -> Plan[tuple[int, tuple[tuple[str, Any], ...]]]:
    by_key = {each.entry.key: each for each in wanted}
    query = {"ids": {"values": list(by_key)}}
    searches = [entries_search(query, len(by_key)), entries_search(query, _EXAMPLES, EVERYTHING)]
    present, whole = yield from index.entries(searches)
    keys = {entry.key for entry in present}
    examples = tuple((_first_read(entry, by_key[entry.key].texts), entry.vectors()[0]) for entry in whole)
    return sum(each.entry.key in keys for each in wanted), examples


def _first_read(entry: Entry, texts: Texts) -> str:
    """Returns the text that an entry's first vector was made from."""
    if not (parts := entry.details["parts"]):
        return whole_text(texts)
    path, start, end, _ = parts[0]
    return titled(title_and_others(texts)[0], texts[path][start:end])
